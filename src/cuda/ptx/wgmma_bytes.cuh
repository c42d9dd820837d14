// Warpgroup matrix products of eight-bit elements, 64 x N x 32 (sm90a). `b` is stored as N rows.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace spanattn::ptx {

// Of an operand in shared memory whose swizzled rows have 64 or 128 bytes.
template <int kRowBytes>
SPANATTN_DEVICE uint64_t byte_descriptor(uint32_t address, int step) {
  constexpr uint64_t kEightRows = 8 * kRowBytes >> 4;
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
  return kSwizzle << 62 | kEightRows << 32 | (Descriptor::at(address, 16) + 32 * step).low;
}

// A product's first step only writes its sums, so that their registers are free until then.
// clang-format off
#define SPANATTN_4(c, n) c(d[n]), c(d[(n) + 1]), c(d[(n) + 2]), c(d[(n) + 3])
#define SPANATTN_16(c, n) SPANATTN_4(c, n), SPANATTN_4(c, (n) + 4), SPANATTN_4(c, (n) + 8), SPANATTN_4(c, (n) + 12)
#define SPANATTN_32(c, n) SPANATTN_16(c, n), SPANATTN_16(c, (n) + 16)
#define SPANATTN_LEFT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

#define SPANATTN_INT8_128(c, ADD)                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" SPANATTN_TEXT_128 "}, %64, %65, " ADD ";" \
               : SPANATTN_32(c, 0), SPANATTN_32(c, 32) : "l"(a), "l"(b))
#define SPANATTN_E4M3_72(c, ADD)                                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" SPANATTN_TEXT_64                      \
               ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, " ADD ", 1, 1;"                             \
               : SPANATTN_32(c, 0), SPANATTN_4(c, 32) : SPANATTN_LEFT, "l"(b))
#define SPANATTN_E4M3_136(c, ADD)                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" SPANATTN_TEXT_128                    \
               ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, " ADD ", 1, 1;"                             \
               : SPANATTN_32(c, 0), SPANATTN_32(c, 32), SPANATTN_4(c, 64) : SPANATTN_LEFT, "l"(b))

SPANATTN_DEVICE void wgmma_int8(int (&d)[64], uint64_t a, uint64_t b, bool add) {
  if (add) { SPANATTN_INT8_128("+r", "1"); } else { SPANATTN_INT8_128("=r", "0"); }
}
SPANATTN_DEVICE void wgmma_e4m3(float (&d)[36], const uint32_t (&a)[4], uint64_t b, bool add) {
  if (add) { SPANATTN_E4M3_72("+f", "1"); } else { SPANATTN_E4M3_72("=f", "0"); }
}
SPANATTN_DEVICE void wgmma_e4m3(float (&d)[68], const uint32_t (&a)[4], uint64_t b, bool add) {
  if (add) { SPANATTN_E4M3_136("+f", "1"); } else { SPANATTN_E4M3_136("=f", "0"); }
}
// clang-format on

}  // namespace spanattn::ptx

// Warpgroup matrix products, 64 x N x 16 with float32 sums, and the handing of registers between warpgroups (sm90a).
#pragma once

#include "cuda/ptx/basic.cuh"

namespace spanattn::ptx {

template <int kRegisters>
SPANATTN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SPANATTN_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

SPANATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SPANATTN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
SPANATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// An operand in shared memory whose rows are 128 bytes, swizzled, in groups of eight.
struct Descriptor {
  uint32_t low;

  // `panel_bytes` is the distance to the next 64 columns, which only a transposed operand spans.
  SPANATTN_DEVICE static Descriptor at(uint32_t address, uint32_t panel_bytes) {
    // In a cluster the address's high bits hold the block's index.
    return {(address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16};
  }

  SPANATTN_DEVICE Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }

  SPANATTN_DEVICE uint64_t bits() const {
    constexpr uint64_t kEightRows = 1024 >> 4;
    constexpr uint64_t kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | low;
  }
};

// An asm statement must spell out each of its N / 2 accumulators, as text and as operands.
// clang-format off
#define SPANATTN_TEXT_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SPANATTN_TEXT_64 SPANATTN_TEXT_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPANATTN_TEXT_80 SPANATTN_TEXT_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SPANATTN_TEXT_96 SPANATTN_TEXT_80 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SPANATTN_TEXT_128 SPANATTN_TEXT_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPANATTN_TEXT_192 SPANATTN_TEXT_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SPANATTN_TEXT_256 SPANATTN_TEXT_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SPANATTN_SUMS_16(n) "+f"(d[n]), "+f"(d[(n) + 1]), "+f"(d[(n) + 2]), "+f"(d[(n) + 3]), \
                            "+f"(d[(n) + 4]), "+f"(d[(n) + 5]), "+f"(d[(n) + 6]), "+f"(d[(n) + 7])
#define SPANATTN_SUMS_32(n) SPANATTN_SUMS_16(n), SPANATTN_SUMS_16((n) + 8)
#define SPANATTN_SUMS_64(n) SPANATTN_SUMS_32(n), SPANATTN_SUMS_32((n) + 16)
#define SPANATTN_SUMS_80(n) SPANATTN_SUMS_64(n), SPANATTN_SUMS_16((n) + 32)
#define SPANATTN_SUMS_96(n) SPANATTN_SUMS_64(n), SPANATTN_SUMS_32((n) + 32)
#define SPANATTN_SUMS_128(n) SPANATTN_SUMS_64(n), SPANATTN_SUMS_64((n) + 32)
#define SPANATTN_SUMS_192(n) SPANATTN_SUMS_128(n), SPANATTN_SUMS_64((n) + 64)
#define SPANATTN_SUMS_256(n) SPANATTN_SUMS_128(n), SPANATTN_SUMS_128((n) + 64)

#define SPANATTN_WGMMA_OF(TYPE, N, ADD, OPERANDS, ...)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.s32 p, " ADD ", 0;"                                            \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                       \
               " {" SPANATTN_TEXT_##N "}, " OPERANDS "; }" : SPANATTN_SUMS_##N(0) : __VA_ARGS__)
#define SPANATTN_WGMMA(...)                                                                            \
  if constexpr (kElement == Element::kBfloat16) { SPANATTN_WGMMA_OF("bf16", __VA_ARGS__); }            \
  else { SPANATTN_WGMMA_OF("f16", __VA_ARGS__); }

// d = a b, or d += a b. `b` is stored as N rows of 16, or if transposed as 16 rows of N; `a` is in registers, or likewise
// in shared memory. The macro's other arguments number the operands that follow the accumulators.
#define SPANATTN_DEFINE_WGMMA(N, ADD, TRANSPOSED, B, A0, A1, A2, A3)                                   \
  template <Element kElement, bool kTransposed, bool kATransposed = false>                             \
  SPANATTN_DEVICE void wgmma(float (&d)[(N) / 2], Descriptor a, Descriptor b, bool add) {              \
    SPANATTN_WGMMA(N, ADD, A0 ", " B ", p, 1, 1, " A1 ", " TRANSPOSED,                                \
                   "r"(int{add}), "n"(int{kTransposed}), "l"(b.bits()), "l"(a.bits()),                 \
                   "n"(int{kATransposed}))                                                             \
  }                                                                                                    \
  template <Element kElement, bool kTransposed>                                                        \
  SPANATTN_DEVICE void wgmma(float (&d)[(N) / 2], const uint32_t (&a)[4], Descriptor b, bool add) {    \
    SPANATTN_WGMMA(N, ADD, "{" A0 ", " A1 ", " A2 ", " A3 "}, " B ", p, 1, 1, " TRANSPOSED,            \
                   "r"(int{add}), "n"(int{kTransposed}), "l"(b.bits()),                                \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                         \
  }
// clang-format on

SPANATTN_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
SPANATTN_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
SPANATTN_DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
SPANATTN_DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
SPANATTN_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
SPANATTN_DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
SPANATTN_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

}  // namespace spanattn::ptx

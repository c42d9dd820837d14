// Conversions to and from eight bits. A word holds four values, the first in its lowest byte.
#pragma once

#include "cuda/ptx/basic.cuh"
#include "plan/numbers.hpp"

namespace spanattn::ptx {

// Clamps each to 0 and 255.
SPANATTN_DEVICE uint32_t pack_saturated(const int (&values)[4]) {
  uint32_t word = 0;
  asm("{ .reg .b32 h; cvt.pack.sat.u8.s32.b32 h, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, h; }"
      : "=r"(word)
      : "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]));
  return word;
}

// The nearest integers to `values` times `factor`, which must fit.
SPANATTN_DEVICE uint32_t pack_int8(const float* values, float factor) {
  // Beside this number a float's last bits are a whole number's.
  const auto bits = [&](int n) { return __float_as_uint(fmaf(values[n], factor, 0x1.8p23F)); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410);
}

// From compute capability 8.9.
SPANATTN_DEVICE uint32_t pack_e4m3(const float (&values)[4]) {
  uint32_t word = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  __trap();
#else
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "  mov.b32 %0, {l, h}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#endif
  return word;
}

// A word's first or last two e4m3, as float16.
SPANATTN_DEVICE uint32_t widen_e4m3(uint32_t word, bool last) {
  uint32_t pair = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  constexpr uint32_t kBoth256 = 0x5C005C00;
  const uint32_t small = E4m3::as_small_halves(__byte_perm(word, 0, last ? 0x3424 : 0x1404));
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(kBoth256));
#else
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // unlike a shift, this costs nothing
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[last ? 1 : 0]));
#endif
  return pair;
}

}  // namespace spanattn::ptx

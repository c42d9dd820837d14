// exp2 and tanh of vectors, to within a few units in the last place. NaN stays NaN.
#pragma once

#include <numbers>

#include "cpu/simd/vector.hpp"

#ifdef __AVX512DQ__
#include <immintrin.h>
#endif

namespace spanattn::cpu::SPANATTN_LEVEL {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x = power * (1 + rest), for x <= 0. The power is 0 below the smallest normal number.
struct Exp2Parts {
  Floats power;
  Floats rest;
};

SPANATTN_INLINE Exp2Parts exp2_parts(Floats x) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // A Chebyshev fit of (2^f - 1) / f for |f| <= 1/2, highest power first.
  constexpr float kFit[] = {1.54614478e-4F, 1.33908668e-3F, 9.61805694e-3F,
                            5.55035695e-2F, 0.240226507F,   std::numbers::ln2_v<float>};
  x = at_least(x, broadcast(-127));
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats rest = kFit[0] * fraction + kFit[1];
#pragma GCC unroll 4
  for (int n = 2; n < 6; ++n) rest = rest * fraction + kFit[n];
  return {bits_as<Floats>(bits_as<Words>(rounded) << 23), rest * fraction};
}

// For x <= 0. Exactly 1 at 0, and exactly 0 at -inf.
#if SPANATTN_LANES == 16
// With AVX-512 this takes 7 instructions rather than 12.
SPANATTN_INLINE Floats exp2(Floats x) {
  const auto exp2_of_fraction = [](Floats f) __attribute__((always_inline)) {
    // A minimax fit of 2^f for 0 <= f <= 1, highest power first.
    // NOLINTNEXTLINE(modernize-use-std-numbers): the fit is better than with ln 2
    constexpr float kFit[] = {0.00186713052F, 0.00901702885F, 0.0557999127F, 0.240164444F, 0.693151295F, 1};
    Floats sum = kFit[0] * f + kFit[1];
#pragma GCC unroll 4
    for (int n = 2; n < 6; ++n) sum = sum * f + kFit[n];
    return sum;
  };
#ifdef __AVX512DQ__
  // These are x - floor(x), which is 0 at -inf, and a product with 2^floor(x).
  const Floats fraction = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, exp2_of_fraction(fraction), x);
#else  // SPANATTN_EMULATE_AVX512
  x = at_least(x, broadcast(-127));
  Ints floor = convert<Ints>(x);
  floor += convert<Floats>(floor) > x;
  return exp2_of_fraction(x - convert<Floats>(floor)) * bits_as<Floats>((bits_as<Words>(floor) + 127) << 23);
#endif
}
#else
SPANATTN_INLINE Floats exp2(Floats x) {
  const Exp2Parts parts = exp2_parts(x);
  return parts.power * parts.rest + parts.power;
}
#endif

SPANATTN_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

SPANATTN_INLINE Floats tanh(Floats x) {
  const Exp2Parts parts = exp2_parts(magnitude(x) * (-2 * kLog2E));
  const Floats less_one = parts.power * parts.rest + (parts.power - 1);  // exact in its leading digits near 0
  const Floats size = magnitude(less_one / (less_one + 2));
  return bits_as<Floats>(bits_as<Words>(size) | (bits_as<Words>(x) & kSignBit));
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

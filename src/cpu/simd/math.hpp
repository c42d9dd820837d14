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

template <int kCount>
SPANATTN_INLINE void split_exp2(const Floats (&x)[kCount], Exp2Parts (&parts)[kCount]) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // A Chebyshev fit of (2^f - 1) / f for |f| <= 1/2, highest power first.
  constexpr float kFit[] = {1.54614478e-4F, 1.33908668e-3F, 9.61805694e-3F,
                            5.55035695e-2F, 0.240226507F,   std::numbers::ln2_v<float>};
  Floats fractions[kCount];
  for (int n = 0; n < kCount; ++n) {
    const Floats bounded = at_least(x[n], broadcast(-127));
    const Floats rounded = bounded + kRounder;
    fractions[n] = bounded - (rounded - kRounder);
    parts[n] = {bits_as<Floats>(bits_as<Words>(rounded) << 23), broadcast(kFit[0])};
  }
#pragma GCC unroll 5
  for (int term = 1; term < 6; ++term) {
    for (int n = 0; n < kCount; ++n) parts[n].rest = parts[n].rest * fractions[n] + kFit[term];
  }
  for (int n = 0; n < kCount; ++n) parts[n].rest *= fractions[n];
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

template <int kCount>
SPANATTN_INLINE void exp2_each(Floats (&x)[kCount]) {
  for (Floats& each : x) each = exp2(each);
}
#else
template <int kCount>
SPANATTN_INLINE void exp2_each(Floats (&x)[kCount]) {
  Exp2Parts parts[kCount];
  split_exp2(x, parts);
  for (int n = 0; n < kCount; ++n) x[n] = parts[n].power * parts[n].rest + parts[n].power;
}
#endif

SPANATTN_INLINE Floats exp(Floats x) {
  Floats lone[] = {x * kLog2E};
  exp2_each(lone);
  return lone[0];
}

// Calls `take(n, 2^exponent_of(n), 2^exponent_of(n + 1))` for each even n from `first` to below `end`. Each step of an
// exponential waits for the last, so several take their steps side by side.
template <int kAbreast = kLanes == 16 ? 2 : 4, class ExponentOf, class Take>
SPANATTN_INLINE void exp2_pairs(int first, int end, const ExponentOf& exponent_of, const Take& take) {
  for (; first + kAbreast - 2 < end; first += kAbreast) {
    Floats powers[kAbreast];
    for (int n = 0; n < kAbreast; ++n) powers[n] = exponent_of(first + n);
    exp2_each(powers);
#pragma GCC unroll 2
    for (int n = 0; n < kAbreast; n += 2) take(first + n, powers[n], powers[n + 1]);
  }
  if constexpr (kAbreast > 2) exp2_pairs<2>(first, end, exponent_of, take);
}

SPANATTN_INLINE Floats tanh(Floats x) {
  Exp2Parts parts[1];
  split_exp2({magnitude(x) * (-2 * kLog2E)}, parts);
  const auto [power, rest] = parts[0];
  const Floats less_one = power * rest + (power - 1);  // exact in its leading digits near 0
  const Floats size = magnitude(less_one / (less_one + 2));
  return bits_as<Floats>(bits_as<Words>(size) | (bits_as<Words>(x) & kSignBit));
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

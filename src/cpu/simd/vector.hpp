// Vectors as wide as this build's level has, in the compiler's own vector types.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __FMA__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPANATTN_INLINE [[gnu::always_inline]] inline

namespace spanattn::cpu::SPANATTN_LEVEL {

inline constexpr int kLanes = SPANATTN_LANES;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Shorts [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using Bytes [[gnu::vector_size(kLanes)]] = int8_t;

template <class To, class From>
SPANATTN_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class To, class From>
SPANATTN_INLINE To convert(From from) {
  return __builtin_convertvector(from, To);
}

template <class Value = Floats>
SPANATTN_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

// Typed, so that the compiler knows which other variables it leaves alone.
SPANATTN_INLINE void store(float* to, Floats values) {
  using Unaligned [[gnu::vector_size(sizeof(Floats)), gnu::aligned(alignof(float))]] = float;
  *reinterpret_cast<Unaligned*>(to) = values;
}

#if defined(__AVX512BW__) && SPANATTN_LANES == 16
// These two touch only the first `bytes`, which are fewer than the vector has. The rest of it reads as zeros.
template <class Vector>
SPANATTN_INLINE Vector load_part(const void* from, int bytes) {
  const __m512i part = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  return load<Vector>(&part);
}
template <class Vector>
SPANATTN_INLINE void store_part(void* to, int bytes, Vector values) {
  __m512i part{};
  std::memcpy(&part, &values, sizeof(values));
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, part);
}
#endif

SPANATTN_INLINE Floats broadcast(float value) { return value - Floats{}; }

// a * b + c, for sums that must come out the same in two places. Left to themselves, g++ 13 and later fuse such an
// expression in some loops and not in others.
SPANATTN_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__) && SPANATTN_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && SPANATTN_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FMA__) && SPANATTN_LANES == 4
  return _mm_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give `value` if either is NaN.
#if defined(__AVX2__) && SPANATTN_LANES == 8
// Left to itself, GCC compares and blends where the bound is a constant.
SPANATTN_INLINE Floats at_least(Floats value, Floats bound) { return __builtin_ia32_maxps256(bound, value); }
SPANATTN_INLINE Floats at_most(Floats value, Floats bound) { return __builtin_ia32_minps256(bound, value); }
#else
SPANATTN_INLINE Floats at_least(Floats value, Floats bound) { return bound > value ? bound : value; }
SPANATTN_INLINE Floats at_most(Floats value, Floats bound) { return bound < value ? bound : value; }
#endif

inline constexpr uint32_t kSignBit = 1U << 31;

SPANATTN_INLINE Floats magnitude(Floats values) { return bits_as<Floats>(bits_as<Words>(values) & ~kSignBit); }

// Exchanges the two off-diagonal blocks of side kSide in each square of twice that side.
template <int kSide, int... kLane>
SPANATTN_INLINE void exchange_blocks(Floats (&square)[kLanes], std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 16
  for (int n = 0; n < kLanes; ++n) {
    if ((n & kSide) != 0) continue;
    const Floats upper = square[n];
    const Floats lower = square[n + kSide];
    square[n] = __builtin_shufflevector(upper, lower, ((kLane & kSide) == 0 ? kLane : kLanes + kLane - kSide)...);
    square[n + kSide] =
        __builtin_shufflevector(upper, lower, ((kLane & kSide) == 0 ? kLane + kSide : kLanes + kLane)...);
  }
  if constexpr (kSide > 1) exchange_blocks<kSide / 2>(square, lanes);
}

SPANATTN_INLINE void transpose(Floats (&square)[kLanes]) {
  exchange_blocks<kLanes / 2>(square, std::make_integer_sequence<int, kLanes>{});
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

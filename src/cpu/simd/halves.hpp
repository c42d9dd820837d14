// bfloat16 and float16 to and from float32. Narrowing rounds to the nearest, ties to even.
#pragma once

#include "cpu/simd/vector.hpp"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace spanattn::cpu::SPANATTN_LEVEL {

// GCC 12 would take four instructions.
SPANATTN_INLINE Words widen(Shorts bits) {
#if defined(__AVX512F__) && SPANATTN_LANES == 16
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(bits)));
#elif defined(__AVX2__) && SPANATTN_LANES == 8
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(bits)));
#else
  return convert<Words>(bits);
#endif
}

SPANATTN_INLINE Floats from_bfloat16(Shorts bits) { return bits_as<Floats>(widen(bits) << 16); }

// In the low half of each word.
SPANATTN_INLINE Words to_bfloat16(Floats values) {
  const auto bits = bits_as<Words>(values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return bits_as<Ints>(magnitude(values)) > 0x7F800000 ? Words{} + 0x7FC0 : rounded;
}

// The next two are for the operands of bfloat16 products, which take subnormal numbers as zero. So may these.
SPANATTN_INLINE Shorts to_operands(Floats values) {
#if defined(__AVX512BF16__) && SPANATTN_LANES == 16
  return bits_as<Shorts>(_mm512_cvtneps_pbh(values));
#else
  return convert<Shorts>(to_bfloat16(values));
#endif
}

SPANATTN_INLINE Words to_operand_pairs(Floats low, Floats high) {
#if defined(__AVX512BF16__) && SPANATTN_LANES == 16
  constexpr Words kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto lows_then_highs = bits_as<__m512i>(_mm512_cvtne2ps_pbh(high, low));
  return bits_as<Words>(_mm512_permutexvar_epi16(bits_as<__m512i>(kLane | (kLane + kLanes) << 16), lows_then_highs));
#else
  return to_bfloat16(low) | to_bfloat16(high) << 16;
#endif
}

// The same in fewer instructions, for softmax's weights. Ties round up, and a NaN may be lost, which their sum keeps.
SPANATTN_INLINE Words to_weight_pairs(Floats low, Floats high) {
  return (bits_as<Words>(low) + 0x8000) >> 16 | ((bits_as<Words>(high) + 0x8000) & 0xFFFF0000U);
}

inline constexpr int kFloat16Shift = 23 - 10;
inline constexpr int kFloat16Rebias = (127 - 15) << 23;

SPANATTN_INLINE Floats from_float16(Shorts bits) {
#if defined(__AVX512F__) && SPANATTN_LANES == 16
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(bits));
#elif defined(__F16C__) && SPANATTN_LANES == 8
  return _mm256_cvtph_ps(bits_as<__m128i>(bits));
#else
  const Words wide = widen(bits);
  const auto size = bits_as<Ints>(wide & 0x7FFF);
  const Ints normal = (size << kFloat16Shift) + kFloat16Rebias;
  const auto subnormal = bits_as<Ints>(convert<Floats>(size) * 0x1p-24F);
  const Ints result = size < 0x400 ? subnormal : (size < 0x7C00 ? normal : normal + kFloat16Rebias);
  return bits_as<Floats>(bits_as<Words>(result) | (wide << 16 & kSignBit));
#endif
}

// In the low half of each word.
SPANATTN_INLINE Words to_float16(Floats values) {
  const Floats size = at_most(magnitude(values), broadcast(0x1p16F));  // which becomes infinity
  const auto bits = bits_as<Words>(size);
  const Words normal = (bits - kFloat16Rebias + 0xFFF + (bits >> kFloat16Shift & 1)) >> kFloat16Shift;
  // The last place of 1/2 is that of a subnormal float16.
  const Words subnormal = bits_as<Words>(size + 0.5F) - bits_as<uint32_t>(0.5F);
  const Words result = size < 0x1p-14F ? subnormal : (size <= 0x1p16F ? normal : Words{} + 0x7E00);
  return result | (bits_as<Words>(values) & kSignBit) >> 16;
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// The matrix product that both passes are made of. vector_product.hpp or amx_product.hpp computes it.
//
// Its operands are words. A word holds one float32, or for the BF16 dot product two bfloat16 that are neighbours along
// the summed axis. Either is stored as a float.
#pragma once

#include "cpu/simd/lookahead.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

inline constexpr int kPerWord = SPANATTN_PER_WORD;

// The right operand and the result are two vectors wide.
inline constexpr int kPanel = 2 * kLanes;

SPANATTN_INLINE constexpr int words_for(int count) { return (count + kPerWord - 1) / kPerWord; }

SPANATTN_INLINE Floats broadcast_word(const float* word) { return bits_as<Floats>(Words{} + load<uint32_t>(word)); }

SPANATTN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if SPANATTN_PER_WORD == 1
  return fused(a, b, sum);
#elif defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
#else  // SPANATTN_EMULATE_AVX512
  const auto low = [](Floats word) { return bits_as<Floats>(bits_as<Words>(word) << 16); };
  const auto high = [](Floats word) { return bits_as<Floats>(bits_as<Words>(word) & 0xFFFF0000U); };
  return low(a) * low(b) + (high(a) * high(b) + sum);
#endif
}

// In words. They are constants so that the inner loop needs no address arithmetic.
struct Steps {
  int left_line;
  int left_depth;
  int right_depth;
};

struct Operands {
  const float* left;
  const float* right;
  int lines;
  int depth;             // in words
  int vectors;           // 1 or 2: how much of the panel is wanted
  Lookahead* lookahead;  // takes a step for each block
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// A language model's queries give much of their weight to a sequence's first key. That key's dK then sums many large
// terms which nearly cancel, and rounding dS to bfloat16 would be most of its error. So in a tile where it has such a
// weight, the warp that holds it adds what was rounded away, in a second product.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

// By a whole warp, of bfloat16 probabilities.
template <int kQueries>
SPANATTN_DEVICE bool has_sink(const Operand<kQueries>& probabilities) {
  // Added to a pair, it sets the top bit of each that is 1/8 or more.
  constexpr uint32_t kToTopBits = 0x42004200;
  uint32_t bits = 0;
#pragma unroll
  for (const auto& step : probabilities.steps) {
#pragma unroll
    for (const uint32_t pair : step) bits |= pair + kToTopBits;
  }
  return WarpTeam::any((bits & 0x80008000) != 0);
}

// dk += (exact - rounded) Q, for 16 queries. `load_queries(matrix, n)` gives their n-th 16 columns, transposed.
template <int kHeadSize, class LoadQueries>
SPANATTN_DEVICE void add_remainders(Accumulator<kHeadSize>& dk, const float* exact, const uint32_t (&rounded)[4],
                                    const LoadQueries& load_queries) {
  constexpr Element kElement = Element::kBfloat16;
  const auto remainder = [&](int n) { return exact[n] - ptx::unpack<kElement>(rounded[n / 2], n % 2 != 0); };
  uint32_t left[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) left[n] = ptx::pack<kElement>(remainder(2 * n), remainder(2 * n + 1));
#pragma unroll
  for (int n = 0; n < kHeadSize / 16; ++n) {
    uint32_t right[4];
    load_queries(right, n);
    ptx::mma<kElement>(dk.values + 8 * n, left, right);
    ptx::mma<kElement>(dk.values + 8 * n + 4, left, right + 2);
  }
}

}  // namespace spanattn::cuda

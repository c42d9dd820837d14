// Folding a fragment's row into a float32 result over other keys; see spanattn_call::merges.
#pragma once

#include <numbers>

#include "cuda/common/fragments.cuh"

namespace spanattn::cuda {

// By a whole warp. Touches nothing if `columns`, an even number, is 0.
template <int kColumns>
SPANATTN_DEVICE void merge_row(const Accumulator<kColumns>& out, int row, float lse, int columns, float* held_out,
                               float* held_lse) {
  constexpr int kPairs = lesser(kColumns / 8, 16);  // loaded together, so that they share one trip to memory
  const int own = ptx::lane_afresh() % 4;
  float2* pairs = reinterpret_cast<float2*>(held_out) + own;
  const float other = columns > 0 ? *held_lse : 0;
  const float lead = lse - other;
  const float ratio = ptx::exp2(-fabsf(lead) * std::numbers::log2e_v<float>);
  const float larger = ptx::reciprocal(1 + ratio);
  const float weight = lead > 0 ? larger : ratio * larger;
  const float other_weight = lead > 0 ? ratio * larger : larger;
#pragma unroll
  for (int first = 0; first < kColumns / 8; first += kPairs) {
    float2 held[kPairs];
#pragma unroll
    for (int n = 0; n < kPairs; ++n) held[n] = 8 * (first + n) < columns - 2 * own ? pairs[4 * (first + n)] : float2{};
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const float* values = out.values + 4 * (first + n) + 2 * row;
      if (other == -INFINITY) held[n] = {};
      if (8 * (first + n) < columns - 2 * own)
        pairs[4 * (first + n)] = {fmaf(values[0], weight, held[n].x * other_weight),
                                  fmaf(values[1], weight, held[n].y * other_weight)};
    }
  }
  __syncwarp();
  if (columns > 0 && own == 0) *held_lse = fmaf(ptx::log2(1 + ratio), std::numbers::ln2_v<float>, fmaxf(lse, other));
}

}  // namespace spanattn::cuda

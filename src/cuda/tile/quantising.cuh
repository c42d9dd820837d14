// What quantising K and V needs, and quantising a warp's queries.
#pragma once

#include "cuda/kernels/quantised.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

inline constexpr float kLargestInt8 = 127;
inline constexpr float kLargestE4m3 = 448;

// What one is worth, if `largest` is to stand for `reach`. Its inverse is finite, also where all values are zero.
SPANATTN_DEVICE float scale_for(float reach, float largest) { return fmaxf(reach * (1 / largest), 0x1p-120F); }

// The n-th of the 16-bit values in one, two or four words.
template <Element kElement, class Words>
SPANATTN_DEVICE float element_at(const Words& words, int n) {
  return ptx::unpack<kElement>(reinterpret_cast<const uint32_t*>(&words)[n / 2], n % 2 != 0);
}

// Writes 16 rows of a tile of INT8, each with its own scale, and each row's product with the keys' means. Returns the
// scales of the thread's two rows, of which it converts a quarter each. `chunk(row, index)` gives eight values.
template <Element kElement, int kHeadSize, class Chunk>
SPANATTN_DEVICE RowValues quantise_queries(int first_row, const Chunk& chunk, const float* key_means, int8_t* tile,
                                           float* mean_scores) {
  constexpr int kShare = kHeadSize / 4;
  const int lane = ptx::lane_afresh();
  const int first = lane % 4 * kShare;
  RowValues scales;
#pragma unroll
  for (int own_row = 0; own_row < 2; ++own_row) {
    const int row = first_row + 8 * own_row + lane / 4;
    float values[kShare];
    float reach = 0;
    float mean_score = 0;
#pragma unroll
    for (int n = 0; n < kShare; n += 8) {
      const uint4 words = chunk(row, first / 8 + n / 8);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float value = values[n + e] = element_at<kElement>(words, e);
        reach = fmaxf(reach, fabsf(value));
        mean_score = fmaf(value, key_means[first + n + e], mean_score);
      }
    }
    mean_score = row_sum(mean_score);
    if (lane % 4 == 0) mean_scores[row] = mean_score;
    scales[own_row] = scale_for(row_max(reach), kLargestInt8);
    const float inverse = ptx::reciprocal(scales[own_row]);
    const auto four = [&](int n) { return ptx::pack_int8(values + n, inverse); };
#pragma unroll
    for (int n = 0; n < kShare; n += 16) {
      *reinterpret_cast<uint4*>(tile + swizzled_offset<kHeadSize>(row, first + n)) = {four(n), four(n + 4), four(n + 8),
                                                                                      four(n + 12)};
    }
  }
  return scales;
}

}  // namespace spanattn::cuda

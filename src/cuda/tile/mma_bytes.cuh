// A warp's products of 8-bit tiles in shared memory, which are laid out by cuda::swizzled_offset().
#pragma once

#include "cuda/kernels/quantised.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragments.cuh"

namespace spanattn::sm80 {

// Loads 16 rows by 32 bytes as one side of a product. The rows of a right side are the result's columns.
template <int kRowBytes, bool kIsLeft>
class ByteReader {
 public:
  SPANATTN_DEVICE explicit ByteReader(const void* tile, int lane = ptx::lane_afresh())
      : first_(ptx::shared_address(tile) +
               (kIsLeft ? cuda::swizzled_offset<kRowBytes>(lane & 15, lane >> 4 << 4)
                        : cuda::swizzled_offset<kRowBytes>((lane & 7) + (lane >> 4 << 3), (lane & 8) << 1))) {}

  SPANATTN_DEVICE void load(uint32_t (&matrix)[4], int across, int deep) const {
    ptx::load_matrix(matrix, (first_ ^ 32 * deep) + 16 * across * kRowBytes);
  }

 private:
  uint32_t first_;
};

// scores += queries keys', with 16 queries for each fragment.
template <int kHeadSize, class Scores, int kFragments>
SPANATTN_DEVICE void multiply_int8(Scores (&scores)[kFragments], const int8_t* queries, const int8_t* keys) {
  const ByteReader<kHeadSize, /*kIsLeft=*/true> left(queries);
  const ByteReader<kHeadSize, /*kIsLeft=*/false> right(keys);
#pragma unroll
  for (int deep = 0; deep < kHeadSize / 32; ++deep) {
    uint32_t a[kFragments][4];
#pragma unroll
    for (int m = 0; m < kFragments; ++m) left.load(a[m], m, deep);
#pragma unroll
    for (int n = 0; n < std::extent_v<decltype(Scores::values)> / 8; ++n) {
      uint32_t b[4];
      right.load(b, n, deep);
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        ptx::mma_int8(scores[m].values + 8 * n, a[m], b);
        ptx::mma_int8(scores[m].values + 8 * n + 4, a[m], b + 2);
      }
    }
  }
}

// product += weights values, where `values` has a row for each channel. The last eight columns get the weights' sums.
template <int kColumns>
SPANATTN_DEVICE void multiply_e4m3(cuda::Accumulator<kColumns>& product, const uint32_t (&weights)[4][4],
                                   const uint8_t* values) {
  constexpr uint32_t kOnes[2] = {cuda::kFourE4m3Ones, cuda::kFourE4m3Ones};
  const ByteReader<cuda::kRecordKeys, /*kIsLeft=*/false> right(values);
#pragma unroll
  for (const auto& step : weights) ptx::mma_e4m3(product.values + product.kCount - 4, step, kOnes);
#pragma unroll
  for (int n = 0; n < kColumns / 16; ++n) {
#pragma unroll
    for (int deep = 0; deep < cuda::kRecordKeys / 32; ++deep) {
      uint32_t b[4];
      right.load(b, n, deep);
      ptx::mma_e4m3(product.values + 8 * n, weights[deep], b);
      ptx::mma_e4m3(product.values + 8 * n + 4, weights[deep], b + 2);
    }
  }
}

}  // namespace spanattn::sm80

// A warp's rows with INT8 scores and e4m3 weights and values. The arithmetic is that of sm90's 8-bit kernel.
#pragma once

#include "cuda/kernels/sm80_eight_bit/shared.cuh"
#include "cuda/tile/byte_softmax.cuh"
#include "cuda/tile/mma_bytes.cuh"

namespace spanattn::sm80 {

template <class T>
class Fp8Rows {
 public:
  static constexpr float kUnitsABinade = 8;

  SPANATTN_DEVICE void attend(WarpQueries queries, const EightBitStage<T>& stage, bool is_masked,
                              const plan::CellBits (&visible)[1]) {
    cuda::IntegerScores scores[1] = {};
    multiply_int8<T::kHeadSize>(scores, queries.bytes, stage.k);
    cuda::ScoreUnits units(queries.units_of(0), stage.key_scales[WarpTeam::member() % 4]);
    if (is_masked) cuda::ByteWeights::hide_all_but(visible[0], scores[0], units);
    cuda::ByteWeights weights;
    weights.weigh(scores[0], units);
    sums_.follow(weights.top);
    typename cuda::WeightedSums<T::kValueSize>::Product product{};
    multiply_e4m3(product, weights.steps, stage.v);
    sums_.add(product, weights.top);
  }

  SPANATTN_DEVICE cuda::RowTotals finish(int /*m*/, cuda::RowValues mean_scores,
                                         const typename T::Statistics& statistics) {
    return sums_.finish(mean_scores, statistics);
  }

  SPANATTN_DEVICE Accumulator<T::kValueSize>& out(int /*m*/) { return sums_.out; }

 private:
  cuda::WeightedSums<T::kValueSize> sums_;
};

}  // namespace spanattn::sm80

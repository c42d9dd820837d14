// A warp's rows with INT8 scores and 16-bit weights and values, for GPUs without FP8.
#pragma once

#include "cuda/kernels/sm80_eight_bit/shared.cuh"
#include "cuda/tile/integer_softmax.cuh"
#include "cuda/tile/mma_bytes.cuh"

namespace spanattn::sm80 {

template <class T>
class Int8Rows {
 public:
  static constexpr float kUnitsABinade = 1;

  SPANATTN_DEVICE void attend(WarpQueries queries, const EightBitStage<T>& stage, bool is_masked,
                              const plan::CellBits (&visible)[T::kFragments]) {
    cuda::OffsetScores<T::kStepKeys> integers[T::kFragments];
    multiply_int8<T::kHeadSize>(integers, queries.bytes, stage.k);
    const float key_scale = stage.key_scales[WarpTeam::member() % 4];
    Accumulator<T::kStepKeys> scores[T::kFragments];
    cuda::IntegerSoftmax::Exponent exponents[T::kFragments];
    bool must_follow = false;
    unrolled<T::kFragments>([&](int m) { scores[m] = integers[m].as_floats(); });
    if (is_masked) unrolled<T::kFragments>([&](int m) { scores[m].hide_all_but(visible[m]); });
    unrolled<T::kFragments>([&](int m) {
      exponents[m] = softmax_[m].exponent_for(queries.units_of(m), key_scale);
      must_follow |= cuda::IntegerSoftmax::must_follow(scores[m], exponents[m]);
    });
    if (WarpTeam::any(must_follow))
      unrolled<T::kFragments>([&](int m) { softmax_[m].follow(scores[m], exponents[m], out_[m]); });
    // With no branch from here to the products, the exponentials run among them.
    cuda::Operand<T::kStepKeys> weights[T::kFragments];
    unrolled<T::kFragments>(
        [&](int m) { softmax_[m].template weigh<T::kElement>(scores[m], exponents[m], weights[m]); });
    const TilePart<decltype(stage.v)> values{stage.v, 0, 0, ptx::lane_afresh()};
    multiply<T::kElement, T::kStepKeys>(out_, left_of(weights), values.right());
  }

  SPANATTN_DEVICE cuda::RowTotals finish(int m, cuda::RowValues mean_scores,
                                         const typename T::Statistics& /*statistics*/) {
    return softmax_[m].finish(mean_scores, out_[m]);
  }

  SPANATTN_DEVICE Accumulator<T::kValueSize>& out(int m) { return out_[m]; }

 private:
  Accumulator<T::kValueSize> out_[T::kFragments] = {};
  cuda::IntegerSoftmax softmax_[T::kFragments];
};

}  // namespace spanattn::sm80

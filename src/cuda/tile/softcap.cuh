// From raw products to scores, with or without a softcap. The hardware's tanh has 11 bits, too few for a score of 50.
#pragma once

#include <type_traits>

#include "cuda/kernels/score_changes.hpp"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

struct CappedScore {
  float score;
  float derivative;
};

// A low cap takes tanh(x) as (e^2x - 1) / (e^2x + 1); see ScoreChanges::has_low_cap.
template <bool kIsLow>
SPANATTN_DEVICE CappedScore cap_score(const ScoreChanges& changes, float product) {
  const float scaled = __fmul_rn(product, changes.scale);
  if constexpr (kIsLow) {
    const float power = ptx::exp2(ptx::lesser_or_nan(scaled, 32));
    const float share = ptx::reciprocal(fmaf(power, changes.inverse_softcap, changes.inverse_softcap));
    return {fmaf(power, share, -share), power * share * share * changes.derivative_factor};
  }
  const float tanh = tanhf(scaled);
  return {__fmul_rn(tanh, changes.options.softcap), fmaf(-tanh, tanh, 1)};
}

// The softcap's derivative at each cell, as float16 in a warp's shared memory: the backward pass has no registers for
// it.
template <int kColumns>
struct SoftcapDerivatives {
  uint4 steps[kColumns / 16][kWarpSize];

  SPANATTN_DEVICE void keep(int step, const uint32_t (&derivatives)[4]) {
    steps[step][ptx::lane_afresh()] = {derivatives[0], derivatives[1], derivatives[2], derivatives[3]};
  }

  SPANATTN_DEVICE void apply(Accumulator<kColumns>& gradient) const {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint4 own = steps[step][ptx::lane_afresh()];
      const uint32_t pairs[] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int n = 0; n < 8; ++n)
        gradient.values[8 * step + n] *= ptx::unpack<Element::kFloat16>(pairs[n / 2], n % 2 != 0);
    }
  }
};

template <int kColumns>
SPANATTN_DEVICE void scale_scores(const ScoreChanges& changes, Accumulator<kColumns>& scores) {
  scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, changes.scale); });
}

// In these two, `keep(step, matrix)` gets the softcap's derivative at each 16 columns, as float16.

template <int kColumns, class Keep>
SPANATTN_DEVICE void cap_scores(const ScoreChanges& changes, Accumulator<kColumns>& scores, const Keep& keep) {
  const auto cap_all = [&](auto is_low) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      Accumulator<16> derivatives;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const CappedScore capped = cap_score<decltype(is_low)::value>(changes, scores.values[8 * step + n]);
        scores.values[8 * step + n] = capped.score;
        derivatives.values[n] = capped.derivative;
      }
      uint32_t matrix[4];
      derivatives.round_step<Element::kFloat16>(0, matrix);
      keep(step, matrix);
    }
  };
  __builtin_expect(changes.has_low_cap, 1) ? cap_all(std::true_type{}) : cap_all(std::false_type{});
}

template <int kColumns, class Keep>
SPANATTN_DEVICE void scale_and_cap(const ScoreChanges& changes, Accumulator<kColumns>& scores, const Keep& keep) {
  changes.options.softcap > 0 ? cap_scores(changes, scores, keep) : scale_scores(changes, scores);
}

}  // namespace spanattn::cuda

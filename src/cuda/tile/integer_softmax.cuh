// Streaming softmax from integer scores to 16-bit weights, which spends no instruction on converting a score.
//
// The tensor cores add each score to the bits of a float whose last place is 1. One multiply-add then takes that offset
// out, scales the score and subtracts the row's anchor. As in softmax.cuh, an anchor moves only when it is far outrun.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/row_totals.cuh"

namespace spanattn::cuda {

inline constexpr float kScoreOffset = 0x1.8p23F;

// A warp's 16 rows of INT8 products, laid out as an Accumulator. They start at the offset.
template <int kColumns>
struct OffsetScores {
  SPANATTN_DEVICE OffsetScores() {
#pragma unroll
    for (int& value : values) value = __float_as_int(kScoreOffset);
  }

  SPANATTN_DEVICE Accumulator<kColumns> as_floats() const {
    Accumulator<kColumns> floats;
#pragma unroll
    for (int n = 0; n < floats.kCount; ++n) floats.values[n] = __int_as_float(values[n]);
    return floats;
  }

  int values[kColumns / 2];
};

class IntegerSoftmax {
 public:
  // A score's weight is 2^(score * factor + addend).
  struct Exponent {
    RowValues factor, addend;
  };

  SPANATTN_DEVICE Exponent exponent_for(RowValues query_units, float key_scale) const {
    Exponent exponent;
    for (int row = 0; row < 2; ++row) {
      exponent.factor[row] = fmaf(query_units[row], key_scale, kLeastUnit);
      exponent.addend[row] = fmaf(-kScoreOffset, exponent.factor[row], -anchor_[row]);
    }
    return exponent;
  }

  // For this thread's scores, of which the hidden ones are minus infinity.
  template <int kColumns>
  SPANATTN_DEVICE static bool must_follow(Accumulator<kColumns>& scores, const Exponent& exponent) {
    const RowValues own = scores.own_maxima();
    const auto in = [&](int row) {
      return (fmaf(own[row], exponent.factor[row], exponent.addend[row]) > kLargestLead) |
             (fabsf(exponent.addend[row]) > kLargestAddend);
    };
    return in(0) | in(1);
  }

  // By a whole warp. Scales the scores, moves the anchors that they outrun, and rescales `out`.
  template <int kColumns, int kValueSize>
  SPANATTN_DEVICE void follow(Accumulator<kColumns>& scores, Exponent& exponent, Accumulator<kValueSize>& out) {
    scores.for_each([&](float& score, int row, int) { score = __fmul_rn(score - kScoreOffset, exponent.factor[row]); });
    const RowValues own = scores.own_maxima();
    RowValues rescale;
    for (int row = 0; row < 2; ++row) {
      const float largest = row_max(own[row]);
      const float raised = largest - anchor_[row] > kLargestLead - 1 ? largest : anchor_[row];
      rescale[row] = ptx::exp2(anchor_[row] - raised);
      anchor_[row] = raised;
    }
    sums_.scale_rows(rescale);
    out.scale_rows(rescale);
    exponent = {{1, 1}, {-anchor_[0], -anchor_[1]}};
  }

  // The tensor cores sum the weights. Additions would keep the unrounded ones in registers to the step's end.
  template <Element kElement, int kColumns>
  SPANATTN_DEVICE void weigh(Accumulator<kColumns>& scores, const Exponent& exponent, Operand<kColumns>& weights) {
    constexpr uint32_t kTwoOnes = kElement == Element::kBfloat16 ? 0x3F803F80 : 0x3C003C00;
    constexpr uint32_t kOnes[2] = {kTwoOnes, kTwoOnes};
    scores.for_each([&](float& score, int row, int) {
      score = ptx::exp2(fmaf(score, exponent.factor[row], exponent.addend[row]));
    });
    scores.template round_into<kElement>(weights);
#pragma unroll
    for (const auto& step : weights.steps) ptx::mma<kElement>(sums_.values, step, kOnes);
  }

  // Normalises `out`. `mean_scores` were taken from all of a row's raw scores.
  template <int kValueSize>
  SPANATTN_DEVICE RowTotals finish(RowValues mean_scores, Accumulator<kValueSize>& out) const {
    RowTotals totals{};
    RowValues factor;
    for (int row = 0; row < 2; ++row) {
      const float sum = sums_.values[2 * row];
      totals.inverse_sum[row] = sum != 0 ? ptx::reciprocal(sum) : 0;
      totals.log_sum[row] = sum != 0 ? anchor_[row] + ptx::log2(sum) : -INFINITY;
      totals.peak[row] = sum != 0 ? mean_scores[row] : 0;
      // Integers hold no NaN, so one in the query or in any key shows only in the peak.
      factor[row] = fmaf(totals.peak[row], 0, totals.inverse_sum[row]);
    }
    out.scale_rows(factor);
    return totals;
  }

 private:
  static constexpr float kLeastUnit = 0x1p-120F;    // so that a hidden score stays infinite
  static constexpr float kLargestLead = 12;         // float16 ends at 2^16
  static constexpr float kLargestAddend = 0x1p22F;  // a larger one is rounded by over a quarter of a binade
  static constexpr float kNoAnchor = -0x1p110F;

  Accumulator<8> sums_{};  // all columns are equal
  RowValues anchor_{kNoAnchor, kNoAnchor};
};

}  // namespace spanattn::cuda

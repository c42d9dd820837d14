// What a row's softmax comes to, and merging it with a result over other keys.
#pragma once

#include <numbers>

#include "core/problem.hpp"
#include "core/residuals.hpp"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

// A row's sum of exponentials is exp(peak * scale) * 2^log_sum.
struct RowTotals {
  RowValues inverse_sum;  // 0 for a row that saw no key
  RowValues log_sum;
  RowValues peak;    // 0 unless the scores are huge
  RowValues excess;  // spanattn_call::weight_excess, where the call has one

  SPANATTN_DEVICE Lse lse(int row, Scale scale) const {
    return Lse::of_sum(peak[row], log_sum[row] * std::numbers::ln2_v<float>, scale.natural);
  }

  SPANATTN_DEVICE void add_sinks(const HeadTable& sinks, int head, Scale scale) {
#pragma unroll 1
    for (int n = 0; n < sinks.rows; ++n) add_sink(sinks.at(n, head), scale);
  }

  // A piece leaves the sinks to the merge.
  SPANATTN_DEVICE void add_options(const ScoreOptions& options, const plan::WorkItem& item, int own_head, Scale scale) {
    if (item.result < 0) add_sinks(options.sinks, item.head + own_head, scale);
    for (float& inverse : inverse_sum.of) inverse *= options.dropout.factor;
  }

  // Adds a logit that carries no value to each row that saw a key.
  SPANATTN_DEVICE void add_sink(float sink, Scale scale) {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    for (int row = 0; row < 2; ++row) {
      if (log_sum[row] == -INFINITY) continue;
      const float lead = fmaf(-peak[row], scale.natural, sink) * kLog2E - log_sum[row];
      const float total = 1 + ptx::exp2(-fabsf(lead));
      const float share = (lead > 0 ? ptx::exp2(-lead) : 1) / total;
      inverse_sum[row] *= share;
      excess[row] *= share;
      // Where the sink leads, a peak far below it would only cancel.
      log_sum[row] = (lead > 0 ? sink * kLog2E : log_sum[row]) + ptx::log2(total);
      if (lead > 0) peak[row] = 0;
    }
  }
};

// For merging a row into a result over other keys; see spanattn_call::merges.
struct MergeWeights {
  SPANATTN_DEVICE MergeWeights(Lse own, Lse held) : holds_none(held.rounded == -INFINITY) {
    const float lead = holds_none ? INFINITY : (own.rounded - held.rounded) + (own.residual - held.residual);
    const float ratio = ptx::exp2(-fabsf(lead) * std::numbers::log2e_v<float>);
    const float larger_share = ptx::reciprocal(1 + ratio);
    of_own = lead > 0 ? larger_share : ratio * larger_share;
    of_held = lead > 0 ? ratio * larger_share : larger_share;
    const Lse larger = lead > 0 ? own : held;
    lse = Lse::of_sum(larger.rounded, fmaf(ptx::log2(1 + ratio), std::numbers::ln2_v<float>, larger.residual));
  }

  SPANATTN_DEVICE float apply(float own, float held) const {
    return fmaf(own, of_own, holds_none ? 0 : held * of_held);
  }

  bool holds_none;
  float of_own, of_held;
  Lse lse;
};

}  // namespace spanattn::cuda

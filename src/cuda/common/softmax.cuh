// Streaming softmax over a warp's 16 rows, without a running maximum.
//
// Softmax is exact for any reference that is subtracted from a row's scores; the maximum only keeps the exponentials in
// range. So a large score of the first visible tile becomes the row's anchor, and stays until a tile's sum shows that
// the probabilities have outgrown their type; they are then scaled back, while still float32. That leaves the main loop
// a multiply-add, an exponential and an add for each score. Most rows' scores are small enough for an anchor of zero,
// which spares each score a register read: the tensor cores leave few.
//
// Two things defeat an anchor: a score 2^127 times above it, and scores so large that an anchor rounds coarsely.
// Both leave the row's sum infinite or NaN, and the caller repeats the row with `careful` set: a true running maximum,
// subtracted before scaling.
//
// The warp branches as one, but each row decides for itself, so no row's bits depend on its neighbours.
#pragma once

#include <cfloat>
#include <numbers>

#include "core/problem.hpp"
#include "cuda/common/fragments.cuh"

namespace spanattn::cuda {

// What the outputs so far must be multiplied by.
struct Rescale {
  bool is_needed = false;
  RowValues factor{1, 1};
};

// A row's sum of exponentials is exp(peak * scale) * 2^log_sum.
struct RowTotals {
  RowValues inverse_sum;  // 0 for a row that saw no key; NaN for one that failed
  RowValues log_sum;
  RowValues peak;  // 0 on a first try

  SPANATTN_DEVICE float lse(int row, Scale scale) const {
    return fmaf(peak[row], scale.natural, log_sum[row] * std::numbers::ln2_v<float>);
  }

  SPANATTN_DEVICE void store_parts(int row, const TokenTensor& lse_parts, int64_t offset) const {
    float* parts = static_cast<float*>(lse_parts.data) + offset;
    parts[0] = peak[row];
    parts[lse_parts.element_stride] = log_sum[row];
  }

  SPANATTN_DEVICE void add_sinks(const HeadTable& sinks, int head, Scale scale) {
#pragma unroll 1
    for (int n = 0; n < sinks.rows; ++n) add_sink(sinks.at(n, head), scale);
  }

  // A piece leaves the sinks to the merge.
  SPANATTN_DEVICE void add_options(const ScoreOptions& options, const plan::WorkItem& item, int own_head, Scale scale) {
    if (item.slot < 0) add_sinks(options.sinks, item.head + own_head, scale);
    for (float& inverse : inverse_sum.of) inverse *= options.dropout.factor;
  }

  // Adds a logit that carries no value to each row that saw a key.
  SPANATTN_DEVICE void add_sink(float sink, Scale scale) {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    for (int row = 0; row < 2; ++row) {
      if (log_sum[row] == -INFINITY) continue;
      const float lead = fmaf(-peak[row], scale.natural, sink) * kLog2E - log_sum[row];
      const float total = 1 + ptx::exp2(-fabsf(lead));
      inverse_sum[row] *= (lead > 0 ? ptx::exp2(-lead) : 1) / total;
      // Where the sink leads, a peak far below it would only cancel.
      log_sum[row] = (lead > 0 ? sink * kLog2E : log_sum[row]) + ptx::log2(total);
      if (lead > 0) peak[row] = 0;
    }
  }
};

// For merging a row into a result over other keys; see spanattn_call::merges.
struct MergeWeights {
  SPANATTN_DEVICE MergeWeights(float own_lse, float held_lse) : holds_none(held_lse == -INFINITY) {
    const float ratio = ptx::exp2(-fabsf(own_lse - held_lse) * std::numbers::log2e_v<float>);
    const float larger = ptx::reciprocal(1 + ratio);
    of_own = own_lse > held_lse ? larger : ratio * larger;
    of_held = own_lse > held_lse ? ratio * larger : larger;
    lse = fmaf(ptx::log2(1 + ratio), std::numbers::ln2_v<float>, fmaxf(own_lse, held_lse));
  }

  SPANATTN_DEVICE float apply(float own, float held) const {
    return fmaf(own, of_own, holds_none ? 0 : held * of_held);
  }

  bool holds_none;
  float of_own, of_held, lse;
};

template <Element kElement>
class RowSoftmax {
 public:
  // A lone tile gains nothing from an anchor of zero, and without one a lone key has a probability of exactly 1.
  SPANATTN_DEVICE void start(bool careful, bool is_lone_tile) {
    prefers_zero_ = !is_lone_tile;
    is_careful_ = careful;
    needs_maximum_ = true;
    is_at_zero_ = false;
    for (int row = 0; row < 2; ++row) {
      anchor_[row] = careful ? 0 : kNoAnchor;
      peak_[row] = careful ? -INFINITY : 0;
      sum_[row] = 0;
    }
  }

  // While this holds, each tile must go through find_reference() first.
  SPANATTN_DEVICE bool needs_maximum() const { return needs_maximum_; }

  // Takes a tile's raw scores, hidden ones being minus infinity.
  template <int kColumns>
  SPANATTN_DEVICE Rescale find_reference(Accumulator<kColumns>& scores, Scale scale) {
    const RowValues top = scores.row_maxima();
    if (is_careful_) return follow_maximum(scores, top, scale);
    drop_anchors(top, scale);
    return {};
  }

  // In place of find_reference(), on a first try's first tile if that hides nothing. Any score will do as an anchor,
  // and the first keys are where language models put their largest.
  template <int kColumns>
  SPANATTN_DEVICE void anchor_on_open_tile(Accumulator<kColumns>& scores, Scale scale) {
    drop_anchors(scores.template row_maxima<kSampledColumns>(), scale);
  }

  // Whether every row of the warp is anchored at zero.
  SPANATTN_DEVICE bool is_at_zero() const { return is_at_zero_; }

  // Turns a tile's scores into unnormalised probabilities. `kAtZero` changes no bit, and needs is_at_zero().
  template <bool kAtZero, int kColumns>
  SPANATTN_DEVICE void exponentiate(Accumulator<kColumns>& scores, Scale scale) {
    scores.for_each([&](float& score, int row, int bit) {
      score = ptx::exp2(kAtZero ? score * scale.base2 : fmaf(score, scale.base2, -anchor_[row]));
      tile_sum_[row] = bit == 0 ? score : tile_sum_[row] + score;
    });
    for (int row = 0; row < 2; ++row) sum_[row] += tile_sum_[row];
  }

  // Whether the tile's probabilities are too large for their type; raise_anchors() must then follow.
  template <bool kAtZero>
  SPANATTN_DEVICE bool has_outgrown() const {
    if constexpr (kAtZero && kIsWide) return false;
    return WarpTeam::any(fmaxf(watched_sum(0), watched_sum(1)) > kLargestTileSum);
  }

  // Returns what the tile's probabilities and the outputs so far must be multiplied by.
  SPANATTN_DEVICE RowValues raise_anchors() {
    // A thread sums at most 2^5 probabilities. Leaving that much keeps the largest at 1 or more, clear of float16's
    // subnormals.
    constexpr float kKeptBinades = 5;
    is_at_zero_ = false;
    RowValues factor{1, 1};
    for (int row = 0; row < 2; ++row) {
      const float largest = row_max(watched_sum(row));
      if (largest > kLargestTileSum) {
        const float anchor = largest < INFINITY ? anchor_[row] + floorf(ptx::log2(largest)) - kKeptBinades : NAN;
        factor[row] = ptx::exp2(anchor_[row] - anchor);
        sum_[row] *= factor[row];
        anchor_[row] = anchor;
      }
    }
    return factor;
  }

  template <bool kIsFirstTry = false>
  SPANATTN_DEVICE RowTotals totals() const {
    RowTotals totals;
    for (int row = 0; row < 2; ++row) {
      const float sum = row_sum(sum_[row]);
      const float inverse = ptx::reciprocal(sum < kLargestRowSum ? sum : NAN);
      const float log_sum = anchor_[row] + ptx::log2(sum);
      totals.inverse_sum[row] = sum == 0 ? 0 : inverse;
      totals.log_sum[row] = sum == 0 ? -INFINITY : log_sum;
      totals.peak[row] = kIsFirstTry ? 0 : fmaxf(peak_[row], -FLT_MAX);
    }
    return totals;
  }

 private:
  static constexpr int kSampledColumns = 32;
  // With this anchor a row's hidden scores give zeros, not NaN.
  static constexpr float kNoAnchor = INFINITY;
  // bfloat16 has float32's range; this leaves it room for the next jump, and float32 room for the products with V.
  static constexpr bool kIsWide = kElement == Element::kBfloat16;
  static constexpr float kLargestTileSum = kIsWide ? 0x1p48F : 0x1p15F;
  // Beyond this, the rounding of log_sum would show in the backward pass's probabilities.
  static constexpr float kLargestAnchor = kIsWide ? 0x1p13F : 0x1p10F;
  // An anchor between these becomes zero. The lower keeps the probabilities that matter clear of the subnormals.
  static constexpr float kLowestZeroAnchor = kIsWide ? -16 : -1;
  static constexpr float kHighestZeroAnchor = kIsWide ? 40 : 9;
  static constexpr float kLargestRowSum = 0x1p126F;

  // In bfloat16 a row at zero stays there, which frees the main loop of the test: it is exact up to scores of about 80.
  SPANATTN_DEVICE float watched_sum(int row) const { return kIsWide && anchor_[row] == 0 ? 0 : tile_sum_[row]; }

  SPANATTN_DEVICE void drop_anchors(RowValues top, Scale scale) {
    for (int row = 0; row < 2; ++row) {
      const float score = top[row] * scale.base2;
      const bool is_near_zero = prefers_zero_ && kLowestZeroAnchor < score && score < kHighestZeroAnchor;
      const float anchor = is_near_zero ? 0 : fabsf(score) < kLargestAnchor ? score : NAN;
      if (anchor_[row] == kNoAnchor && top[row] != -INFINITY) anchor_[row] = anchor;
    }
    needs_maximum_ = WarpTeam::any(anchor_[0] == kNoAnchor || anchor_[1] == kNoAnchor);
    is_at_zero_ = !WarpTeam::any(anchor_[0] != 0 || anchor_[1] != 0);
  }

  template <int kColumns>
  SPANATTN_DEVICE Rescale follow_maximum(Accumulator<kColumns>& scores, RowValues top, Scale scale) {
    Rescale rescale;
    for (int row = 0; row < 2; ++row) {
      const float peak = fmaxf(peak_[row], top[row]);
      top[row] = peak == -INFINITY ? 0 : peak;
      rescale.factor[row] = ptx::exp2((peak_[row] - top[row]) * scale.base2);
      sum_[row] *= rescale.factor[row];
      peak_[row] = peak;
    }
    scores.for_each([&](float& score, int row, int) { score -= top[row]; });
    rescale.is_needed = WarpTeam::any(rescale.factor[0] != 1 || rescale.factor[1] != 1);
    return rescale;
  }

  RowValues anchor_;  // in scaled base-2 units; 0 when careful
  RowValues peak_;    // the raw running maximum when careful; otherwise 0
  RowValues sum_;     // of this thread's columns
  RowValues tile_sum_;
  bool is_careful_;
  bool needs_maximum_;
  bool prefers_zero_;
  bool is_at_zero_;
};

}  // namespace spanattn::cuda

// Streaming softmax over a warp's 16 rows, without a running maximum.
//
// Softmax is exact for any reference that is subtracted from a row's scores; the maximum only keeps the exponentials in
// range. So the first visible tile's maximum becomes the row's anchor, and stays until a tile's sum shows that the
// probabilities have outgrown their type; they are then scaled back, while still float32. That leaves the main loop a
// multiply-add, an exponential and an add for each score.
//
// Two things defeat an anchor: a score 2^127 times above it, and scores so large that `score * scale` rounds coarsely.
// Both leave the row's sum infinite or NaN, and the caller repeats the row with `careful` set: a true running maximum,
// subtracted before scaling.
//
// The warp branches as one, but each row decides for itself, so no row's bits depend on its neighbours.
#pragma once

#include "cuda/common/fragments.cuh"

namespace spanattn::cuda {

struct Scale {
  float natural;  // positive
  float base2;    // natural * log2(e)
};

// What the outputs so far must be multiplied by.
struct Rescale {
  bool is_needed = false;
  RowValues factor{1, 1};
};

struct RowTotals {
  RowValues inverse_sum;  // 0 for a row that saw no key; NaN for one that failed
  RowValues lse;
};

template <Element kElement>
class RowSoftmax {
 public:
  SPANATTN_DEVICE void start(bool careful) {
    is_careful_ = careful;
    needs_maximum_ = true;
    for (int row = 0; row < 2; ++row) {
      anchor_[row] = careful ? 0 : kNoAnchor;
      peak_[row] = careful ? -INFINITY : 0;
      sum_[row] = 0;
    }
  }

  // Turns a tile's raw scores, hidden ones being minus infinity, into unnormalised probabilities.
  template <int kColumns>
  SPANATTN_DEVICE Rescale advance(Accumulator<kColumns>& scores, Scale scale) {
    Rescale rescale;
    if (needs_maximum_) [[unlikely]] {
      const RowValues top = scores.row_maxima();
      if (is_careful_) [[unlikely]] {
        rescale = follow_maximum(scores, top, scale);
      } else {
        drop_anchors(top, scale);
      }
    }
    RowValues tile_sum{};
    scores.for_each([&](float& score, int row, int bit) {
      score = ptx::exp2(fmaf(score, scale.base2, -anchor_[row]));
      tile_sum[row] = bit == 0 ? score : tile_sum[row] + score;
    });
    for (int row = 0; row < 2; ++row) sum_[row] += tile_sum[row];
    if (WarpTeam::any(fmaxf(tile_sum[0], tile_sum[1]) > kLargestTileSum)) [[unlikely]] {
      rescale = raise_anchors(tile_sum);
      scores.scale_rows(rescale.factor);
    }
    return rescale;
  }

  SPANATTN_DEVICE RowTotals totals(Scale scale) const {
    RowTotals totals;
    for (int row = 0; row < 2; ++row) {
      const float sum = row_sum(sum_[row]);
      const float inverse = ptx::reciprocal(sum < kLargestRowSum ? sum : NAN);
      const float lse = fmaf(peak_[row], scale.natural, (anchor_[row] + ptx::log2(sum)) * kLn2);
      totals.inverse_sum[row] = sum == 0 ? 0 : inverse;
      totals.lse[row] = sum == 0 ? -INFINITY : lse;
    }
    return totals;
  }

 private:
  static constexpr float kLn2 = 0.693147180559945F;
  // With this anchor a row's hidden scores give zeros, not NaN.
  static constexpr float kNoAnchor = INFINITY;
  // Beyond this, rounding moves the anchor by more than a quarter of a binade.
  static constexpr float kLargestAnchor = 0x1p22F;
  // bfloat16 has float32's range, and leaves the rest of it for the next jump.
  static constexpr float kLargestTileSum = kElement == Element::kBfloat16 ? 0x1p24F : 0x1p15F;
  static constexpr float kLargestRowSum = 0x1p126F;

  SPANATTN_DEVICE void drop_anchors(RowValues top, Scale scale) {
    for (int row = 0; row < 2; ++row) {
      const float anchor = top[row] * scale.base2;
      if (anchor_[row] == kNoAnchor && top[row] != -INFINITY) anchor_[row] = fabsf(anchor) < kLargestAnchor ? anchor : NAN;
    }
    needs_maximum_ = WarpTeam::any(anchor_[0] == kNoAnchor || anchor_[1] == kNoAnchor);
  }

  SPANATTN_DEVICE Rescale raise_anchors(RowValues tile_sum) {
    // A thread sums at most 2^5 probabilities. Leaving that much keeps the largest at 1 or more, clear of float16's
    // subnormals.
    constexpr float kKeptBinades = 5;
    Rescale rescale{true};
    for (int row = 0; row < 2; ++row) {
      const float largest = row_max(tile_sum[row]);
      if (largest > kLargestTileSum) {
        const float anchor = largest < INFINITY ? anchor_[row] + floorf(ptx::log2(largest)) - kKeptBinades : NAN;
        rescale.factor[row] = ptx::exp2(anchor_[row] - anchor);
        sum_[row] *= rescale.factor[row];
        anchor_[row] = anchor;
      }
    }
    return rescale;
  }

  template <int kColumns>
  SPANATTN_DEVICE Rescale follow_maximum(Accumulator<kColumns>& scores, RowValues top, Scale scale) {
    Rescale rescale{true};
    for (int row = 0; row < 2; ++row) {
      const float peak = fmaxf(peak_[row], top[row]);
      top[row] = peak == -INFINITY ? 0 : peak;
      rescale.factor[row] = ptx::exp2((peak_[row] - top[row]) * scale.base2);
      sum_[row] *= rescale.factor[row];
      peak_[row] = peak;
    }
    scores.for_each([&](float& score, int row, int) { score -= top[row]; });
    return rescale;
  }

  RowValues anchor_;  // in scaled base-2 units; 0 when careful
  RowValues peak_;    // the raw running maximum when careful; otherwise 0
  RowValues sum_;     // of this thread's columns
  bool is_careful_;
  bool needs_maximum_;
};

}  // namespace spanattn::cuda

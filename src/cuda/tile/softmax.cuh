// Streaming softmax over a warp's 16 rows, without a running maximum.
//
// Softmax is exact for any reference that is subtracted from a row's scores; the maximum only keeps the exponentials in
// range. So a large score of the first visible tile becomes the row's anchor, and stays until a score is so far above
// it that the probabilities would outgrow their type. Most rows' scores are small enough for an anchor of zero, which
// spares each score a register read: the tensor cores leave few. A huge score would round coarsely once scaled, so it
// becomes the row's peak instead, which is subtracted before scaling.
//
// A kernel may look for such a score before it takes a tile's exponentials, with follow(), or learn of it afterwards,
// from the TileSums, and then compute the tile's scores again. Both give the same bits. The warp branches as one, but
// each row decides for itself, so no row's bits depend on its neighbours.
#pragma once

#include "cuda/tile/row_totals.cuh"

namespace spanattn::cuda {

// What the outputs so far must be multiplied by.
struct Rescale {
  bool is_needed = false;
  RowValues factor{1, 1};
};

// A thread's sums of a tile's probabilities.
struct TileSums {
  RowValues of_rows;
  bool has_outgrown;  // in some lane wherever follow() would have moved a reference, and seldom otherwise
};

template <Element kElement, bool kIsAlwaysCareful = true>
class RowSoftmax {
 public:
  // A careful softmax follows every tile, and keeps its anchors near the maxima, which leaves float32's range to the
  // products with V. A lone tile gains nothing from an anchor of zero, and without one a lone key has a probability of
  // exactly 1.
  SPANATTN_DEVICE void start(bool careful = true, bool is_lone_tile = false) {
    is_careful_ = careful;
    prefers_zero_ = !careful && !is_lone_tile;
    must_follow_ = true;
    has_peaks_ = false;
    is_at_zero_ = false;
    anchor_ = {kNoAnchor, kNoAnchor};
    peak_ = sum_ = rounded_sum_ = {};
  }

  // While this holds, no tile may skip follow().
  SPANATTN_DEVICE bool must_follow() const { return must_follow_; }

  // Whether every row of the warp is anchored at zero, and may skip follow().
  SPANATTN_DEVICE bool is_at_zero() const { return is_at_zero_; }

  // For a first tile that hides nothing. Any score will do as an anchor, and the first keys are where language models
  // put their largest.
  template <int kColumns>
  SPANATTN_DEVICE void anchor_on_open_tile(Accumulator<kColumns>& scores, Scale scale) {
    const RowValues own = scores.template own_maxima<kSampledColumns>();
    // Usually one vote gives the same as the rest.
    if (!WarpTeam::any(!(is_near_zero(own[0] * scale.base2) & is_near_zero(own[1] * scale.base2)))) {
      anchor_ = {};
      must_follow_ = false;
      is_at_zero_ = true;
      return;
    }
    for (int row = 0; row < 2; ++row) {
      const float top = row_max(own[row]);
      if (top != -INFINITY) refer_to(top, row, scale);
    }
    review();
  }

  // False in every lane only if follow() would do nothing, so that one vote can serve several fragments.
  template <int kColumns>
  SPANATTN_DEVICE bool has_to_follow(Accumulator<kColumns>& scores, Scale scale) const {
    const RowValues own = scores.own_maxima();
    const auto may_move = [&](int row) {
      return (fmaf(own[row], scale.base2, -anchor_[row]) > kCarefulLead) | (anchor_[row] == kNoAnchor);
    };
    return may_move(0) | may_move(1) | has_peaks_;
  }

  // Takes a tile's raw scores, hidden ones being minus infinity. Moves the references that they outrun, and subtracts
  // the peaks.
  template <int kColumns>
  SPANATTN_DEVICE Rescale follow(Accumulator<kColumns>& scores, Scale scale) {
    const RowValues own = scores.own_maxima();
    Rescale rescale;
    if (WarpTeam::any(outruns(own[0], 0, scale) | outruns(own[1], 1, scale))) {
      for (int row = 0; row < 2; ++row) {
        const float top = row_max(own[row]);
        if (outruns(top, row, scale)) rescale.factor[row] = move_to(top, row, scale);
      }
      rescale.is_needed = WarpTeam::any(rescale.factor[0] != 1 || rescale.factor[1] != 1);
      review();
    }
    if (has_peaks_) scores.for_each([&](float& score, int row, int) { score -= peak_[row]; });
    return rescale;
  }

  // For warps that take turns at the tiles of the same rows: each adopts the other's reference after its turn, and at
  // the end adds its sums.
  SPANATTN_DEVICE float4 reference() const { return {anchor_[0], anchor_[1], peak_[0], peak_[1]}; }
  SPANATTN_DEVICE float4 sums() const { return {sum_[0], sum_[1], rounded_sum_[0], rounded_sum_[1]}; }

  SPANATTN_DEVICE Rescale adopt(float4 reference, Scale scale) {
    const RowValues anchors{reference.x, reference.y};
    const RowValues peaks{reference.z, reference.w};
    const auto has_moved = [&](int row) { return (anchors[row] != anchor_[row]) | (peaks[row] != peak_[row]); };
    Rescale rescale;
    if (!WarpTeam::any(has_moved(0) | has_moved(1))) return rescale;
    for (int row = 0; row < 2; ++row) {
      const float anchor = anchor_[row];
      const float peak = peak_[row];
      anchor_[row] = anchors[row];
      peak_[row] = peaks[row];
      rescale.factor[row] = rescale_from(anchor, peak, row, scale);
    }
    rescale.is_needed = WarpTeam::any(rescale.factor[0] != 1 || rescale.factor[1] != 1);
    review();
    return rescale;
  }

  SPANATTN_DEVICE void add_sums(float4 sums) {
    sum_ = {sum_[0] + sums.x, sum_[1] + sums.y};
    rounded_sum_ = {rounded_sum_[0] + sums.z, rounded_sum_[1] + sums.w};
  }

  // Turns a tile's scores into unnormalised probabilities. `kAtZero` changes no bit, and needs is_at_zero().
  template <bool kAtZero = false, int kColumns>
  SPANATTN_DEVICE TileSums exponentiate(Accumulator<kColumns>& scores, Scale scale) const {
    return exponentiate<kAtZero>(scores, scale, [] {});
  }

  // The same, with a call of `halfway` after half of them.
  template <bool kAtZero, int kColumns, class Halfway>
  SPANATTN_DEVICE TileSums exponentiate(Accumulator<kColumns>& scores, Scale scale, const Halfway& halfway) const {
    // The last few are judged by their exponents, so that the verdict is in before their exponentials are.
    constexpr int kFirstLateBit = kColumns / 4 - kLateColumns / 4;
    RowValues sums, early_sums;
    float late_lead = 0;
    scores.for_each([&](float& score, int row, int bit) {
      if (row == 0 && bit == kColumns / 8) halfway();
      const float lead = kAtZero ? score * scale.base2 : fmaf(score, scale.base2, -anchor_[row]);
      score = ptx::exp2(lead);
      sums[row] = bit == 0 ? score : sums[row] + score;
      if (bit < kFirstLateBit) early_sums[row] = sums[row];
      if (bit >= kFirstLateBit) late_lead = bit == kFirstLateBit && row == 0 ? lead : fmaxf(late_lead, lead);
    });
    const bool leads_late = late_lead > kLargestLead;
    const bool leads_early = fmaxf(early_sums[0], early_sums[1]) > kLargestTileSum;
    return {sums, static_cast<bool>(leads_late | leads_early)};
  }

  SPANATTN_DEVICE void add(const TileSums& sums) {
    for (int row = 0; row < 2; ++row) sum_[row] += sums.of_rows[row];
  }

  // For RowTotals::excess. Each tile's must come before the next follow().
  template <int kColumns>
  SPANATTN_DEVICE void add_rounded(const Operand<kColumns>& probabilities) {
    const RowValues sums = sums_of(probabilities);
    for (int row = 0; row < 2; ++row) rounded_sum_[row] += sums[row];
  }

  // This thread's rounded sums, less its exact ones.
  SPANATTN_DEVICE RowValues own_excess() const { return {rounded_sum_[0] - sum_[0], rounded_sum_[1] - sum_[1]}; }

  // RowTotals::excess, from an own_excess() that was taken before add_rounded() had the last tile.
  template <int kColumns>
  SPANATTN_DEVICE static RowValues excess_with(const Operand<kColumns>& last, RowValues own, RowValues inverse_sums) {
    const RowValues sums = sums_of(last);
    return {row_sum(own[0] + sums[0]) * inverse_sums[0], row_sum(own[1] + sums[1]) * inverse_sums[1]};
  }

  template <bool kHasExcess = true>
  SPANATTN_DEVICE RowTotals totals() const {
    RowTotals totals;
    for (int row = 0; row < 2; ++row) {
      const float sum = row_sum(sum_[row]);
      const float inverse = ptx::reciprocal(sum);
      const float log_sum = anchor_[row] + ptx::log2(sum);
      totals.inverse_sum[row] = sum == 0 ? 0 : inverse;
      totals.log_sum[row] = sum == 0 ? -INFINITY : log_sum;
      totals.peak[row] = peak_[row];
      totals.excess[row] = kHasExcess ? row_sum(own_excess()[row]) * totals.inverse_sum[row] : 0;
    }
    return totals;
  }

 private:
  static constexpr int kSampledColumns = 32;
  static constexpr int kLateColumns = 16;
  // With this anchor a row's hidden scores give zeros, not NaN.
  static constexpr float kNoAnchor = INFINITY;
  static constexpr bool kIsWide = kElement == Element::kBfloat16;
  // How far a score may be above its anchor. bfloat16 has float32's range, and leaves half of it to the products with
  // V.
  static constexpr float kLargestLead = kIsWide ? 60 : 15.9F;
  static constexpr float kCarefulLead = 4;
  static constexpr float kLargestTileSum = kIsWide ? 0x1.Fp59F : 0x1.Cp15F;  // a little under 2 to that power
  // Beyond this, the rounding of log_sum would show in the backward pass's probabilities.
  static constexpr float kLargestAnchor = kIsWide ? 0x1p13F : 0x1p10F;
  // An anchor between these becomes zero. The lower keeps the probabilities that matter clear of the subnormals.
  static constexpr float kLowestZeroAnchor = kIsWide ? -16 : -1;
  static constexpr float kHighestZeroAnchor = kIsWide ? 40 : 9;

  template <int kColumns>
  SPANATTN_DEVICE static RowValues sums_of(const Operand<kColumns>& probabilities) {
    float sums[2][2];
#pragma unroll
    for (int n = 0; n < kColumns / 2; ++n) {
      float& sum = sums[n / 2 % 2][n % 2];
      sum = n < 4 ? probabilities.template at<kElement>(n) : sum + probabilities.template at<kElement>(n);
    }
    return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
  }

  SPANATTN_DEVICE bool is_careful() const { return kIsAlwaysCareful || is_careful_; }

  SPANATTN_DEVICE bool outruns(float score, int row, Scale scale) const {
    const float lead = fmaf(score - peak_[row], scale.base2, -anchor_[row]);
    const bool has_none = anchor_[row] == kNoAnchor;  // and so a lead of minus infinity
    return (lead > (is_careful() ? kCarefulLead : kLargestLead)) | (has_none & (score != -INFINITY));
  }

  SPANATTN_DEVICE bool is_near_zero(float scaled) const {
    return !kIsAlwaysCareful && prefers_zero_ && kLowestZeroAnchor < scaled && scaled < kHighestZeroAnchor;
  }

  SPANATTN_DEVICE void refer_to(float score, int row, Scale scale) {
    const float scaled = score * scale.base2;
    const bool is_huge = !(fabsf(scaled) < kLargestAnchor);
    anchor_[row] = is_huge || is_near_zero(scaled) ? 0 : scaled;
    peak_[row] = is_huge ? score : 0;
  }

  // Returns what the row's sums so far must be multiplied by.
  SPANATTN_DEVICE float move_to(float score, int row, Scale scale) {
    const float anchor = anchor_[row];
    const float peak = peak_[row];
    refer_to(score, row, scale);
    return rescale_from(anchor, peak, row, scale);
  }

  SPANATTN_DEVICE float rescale_from(float anchor, float peak, int row, Scale scale) {
    const float factor =
        anchor == kNoAnchor ? 1 : ptx::exp2(fmaf(peak - peak_[row], scale.base2, anchor - anchor_[row]));
    sum_[row] *= factor;
    rounded_sum_[row] *= factor;
    return factor;
  }

  SPANATTN_DEVICE void review() {
    has_peaks_ = WarpTeam::any(peak_[0] != 0 || peak_[1] != 0);
    if constexpr (kIsAlwaysCareful) return;
    must_follow_ = WarpTeam::any(anchor_[0] == kNoAnchor || anchor_[1] == kNoAnchor) || has_peaks_ || is_careful_;
    is_at_zero_ = !WarpTeam::any(anchor_[0] != 0 || anchor_[1] != 0) && !must_follow_;
  }

  RowValues anchor_;       // in scaled base-2 units; 0 where there is a peak
  RowValues peak_;         // a raw score, or 0
  RowValues sum_;          // of this thread's columns
  RowValues rounded_sum_;  // the same, as the product with V takes them
  bool is_careful_;
  bool prefers_zero_;
  bool must_follow_;
  bool has_peaks_;
  bool is_at_zero_;
};

}  // namespace spanattn::cuda

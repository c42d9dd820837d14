// Streaming softmax from integer scores to e4m3 weights, which takes no exponential of any score.
//
// An e4m3 byte is nearly a logarithm: each step is an eighth of a binade. So a score, measured in eighths and rounded,
// is the byte of its own exponential. Between powers of two the bytes lie on a chord, a little above the exponential.
// That cancels in the output, because the product with V also sums the same bytes.
#pragma once

#include "cuda/kernels/quantised.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/tile/row_totals.cuh"

namespace spanattn::cuda {

// A warp's 16 rows of INT8 products over 128 keys, laid out as an Accumulator. None exceeds 2^21 in magnitude.
struct IntegerScores {
  int values[64];
};

// What one integer score is worth in each of a thread's rows, in eighths of a binade.
struct ScoreUnits {
  // The floor changes a typical score by a thousandth of a binade, and bounds the inverse.
  SPANATTN_DEVICE ScoreUnits(RowValues query_units, float key_scale) {
    for (int row = 0; row < 2; ++row) {
      unit[row] = fmaf(query_units[row], key_scale, 0x1p-23F);
      inverse[row] = ptx::reciprocal(unit[row]);
    }
  }

  RowValues unit, inverse;
};

// A tile's weights as the left side of a product. Each row is scaled by its own largest score in the tile, so that no
// tile can saturate or vanish.
class ByteWeights {
 public:
  static constexpr int kTopByte = 120;  // 256 in e4m3

  SPANATTN_DEVICE static void hide_all_but(plan::CellBits visible, IntegerScores& scores, ScoreUnits& units) {
    constexpr int kHidden = -(1 << 30);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        if ((visible.rows[row] >> bit & 1) == 0) scores.values[bit / 2 * 4 + 2 * row + bit % 2] = kHidden;
      }
      if (visible.rows[row] != 0) continue;
      units.unit[row] = 0x1p90F;  // which puts the thread's largest score below any anchor
      units.inverse[row] = 0;
    }
  }

  SPANATTN_DEVICE void weigh(const IntegerScores& scores, const ScoreUnits& units) {
    constexpr float kLeastFloat = 0x1p-149F;
    constexpr float kRounder = 0x1.8p23F;
    int reference[2];
    float reference_byte[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int largest = largest_of(scores, row);
      const float own = __fmul_rn(static_cast<float>(largest), units.unit[row]);
      // The reference's byte cannot hold a fraction, so it is the score that lies at the next whole eighth.
      const float whole = __fadd_ru(__fadd_ru(own, kRounder), -kRounder);
      reference[row] =
          largest + (__float_as_int(fmaf(whole - own, units.inverse[row], 0x1p23F)) - __float_as_int(0x1p23F));
      top[row] = row_max(whole);
      reference_byte[row] = fmaf(whole - top[row], kLeastFloat, kTopByte * kLeastFloat);
    }
    // A small positive integer, read as a float, is that many times the least float. So is the result, which the
    // multiply-add therefore rounds to an integer. A negative one saturates to zero.
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const int row = word % 2;
      const int* own = scores.values + word / 2 * 8 + 2 * row;
      const auto byte_of = [&](int score) {
        return __float_as_int(fmaf(__int_as_float(reference[row] - score), -units.unit[row], reference_byte[row]));
      };
      steps[word / 4][word % 4] =
          ptx::pack_saturated({byte_of(own[0]), byte_of(own[1]), byte_of(own[4]), byte_of(own[5])});
    }
  }

  uint32_t steps[4][4];  // of 32 keys each, in the order of column_at_byte()
  RowValues top;         // the score whose byte is kTopByte, in eighths

 private:
  SPANATTN_DEVICE static int largest_of(const IntegerScores& scores, int row) {
    const int* own = scores.values + 2 * row;
    int even = max(own[0], own[1]);
    int odd = max(own[4], own[5]);
#pragma unroll
    for (int n = 8; n < 64; n += 8) {
      even = __vimax3_s32(even, own[n], own[n + 1]);
      odd = __vimax3_s32(odd, own[n + 4], own[n + 5]);
    }
    return max(even, odd);
  }
};

// The tensor cores keep few bits of a long e4m3 sum, so each tile's product is added here, in float32.
template <int kColumns>
class WeightedSums {
 public:
  // Eight more columns of V hold ones.
  using Product = Accumulator<kColumns + 8>;

  // Before add() of the same tile.
  SPANATTN_DEVICE void follow(RowValues top) {
    constexpr float kLargestLead = 8 * 60;
    if (!WarpTeam::any(fmaxf(top[0] - anchor_[0], top[1] - anchor_[1]) > kLargestLead)) return;
    RowValues factor;
    for (int row = 0; row < 2; ++row) {
      const float raised = top[row] - anchor_[row] > kLargestLead ? top[row] : anchor_[row];
      factor[row] = ptx::exp2((anchor_[row] - raised) / 8);
      anchor_[row] = raised;
      sum_[row] *= factor[row];
    }
    out.scale_rows(factor);
  }

  SPANATTN_DEVICE void add(const Product& product, RowValues top) {
    RowValues weight;
    for (int row = 0; row < 2; ++row) {
      weight[row] = ptx::exp2((top[row] - anchor_[row]) / 8);
      sum_[row] = fmaf(product.values[out.kCount + 2 * row], weight[row], sum_[row]);
    }
#pragma unroll
    for (int n = 0; n < out.kCount; ++n) out.values[n] = fmaf(product.values[n], weight[n / 2 % 2], out.values[n]);
  }

  // Normalises `out`, and gives it V's scales and means again. `mean_scores` were taken from all of a row's raw scores.
  SPANATTN_DEVICE RowTotals finish(RowValues mean_scores, const ChannelStatistics<kColumns>& statistics) {
    // The logarithm of kTopByte's value, and of the 4.07% by which the chords lie above the exponential on average.
    constexpr float kLogOfTop = 8.0575F;
    RowTotals totals{};
    for (int row = 0; row < 2; ++row) {
      const bool has_keys = sum_[row] != 0;
      totals.inverse_sum[row] = has_keys ? ptx::reciprocal(sum_[row]) : 0;
      totals.log_sum[row] = has_keys ? anchor_[row] / 8 + (ptx::log2(sum_[row]) - kLogOfTop) : -INFINITY;
      totals.peak[row] = has_keys ? mean_scores[row] : 0;
    }
    const int first_channel = 2 * (ptx::lane_afresh() % 4);
    out.for_each([&](float& value, int row, int bit) {
      const int channel = first_channel + column_of(bit);
      // Integers hold no NaN, so one in the query or in any key shows only in the peak.
      const float mean = fmaf(totals.peak[row], 0, statistics.value_means[channel]);
      const float inverse_sum = totals.inverse_sum[row];
      value = inverse_sum == 0 ? 0 : fmaf(value * inverse_sum, statistics.value_scales[channel], mean);
    });
    return totals;
  }

  Accumulator<kColumns> out{};

 private:
  static constexpr float kNoAnchor = -0x1p110F;

  RowValues sum_{};
  RowValues anchor_{kNoAnchor, kNoAnchor};  // in eighths
};

}  // namespace spanattn::cuda

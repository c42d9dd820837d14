// Merging the pieces of one row, whose keys were cut.
#pragma once

#include <cfloat>

#include "cuda/tile/residual_bytes.cuh"
#include "cuda/tile/row_numbers.cuh"

namespace spanattn::cuda {

// Where a piece's result for the row lies.
struct PieceRow {
  float* values;
  PieceTotals* totals;
};

SPANATTN_DEVICE PieceRow piece_row(const PieceResults& results, int result, int row) {
  const int64_t index = int64_t{result} * results.rows + row;
  return {results.values + index * results.width, results.totals + index};
}

// kLanes neighbouring lanes share the row's columns, four at a time. Each works out the weights for itself.
template <int kColumns, int kLanes = kWarpSize>
class MergedPieces {
 public:
  // `piece_of(n)` gives a PieceRow of `width` columns. The values of one that saw no key may be anything.
  template <int kBatch, class PieceOf>
  SPANATTN_DEVICE void merge(int count, int width, Scale scale, const PieceOf& piece_of) {
    float sum = 0;  // of the weights, relative to totals_
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      // Unconditional loads, so that a batch of them is in flight together.
      PieceTotals totals[kBatch];
      float4 given[kBatch][kRounds];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const PieceRow piece = piece_of(lesser(first + n, count - 1));
        totals[n] = *piece.totals;
        if (first + n >= count) totals[n].log_sum = -INFINITY;
        for_each_four([&](int round, int column) {
          given[n][round] = *reinterpret_cast<const float4*>(piece.values + lesser(column, width - 4));
        });
      }
      const float kept = move_reference(totals, scale);
      sum *= kept;
      scale_by(kept);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (totals[n].log_sum == -INFINITY) continue;
        const float weight = ptx::exp2(totals[n].log_sum - totals_.log_sum);
        sum += weight;
        totals_.excess = fmaf(totals[n].excess, weight, totals_.excess);
        for_each_four([&](int round, int) {
          const float values[] = {given[n][round].x, given[n][round].y, given[n][round].z, given[n][round].w};
          for (int e = 0; e < 4; ++e) values_[round][e] = fmaf(values[e], weight, values_[round][e]);
        });
      }
    }
    totals_.log_sum += ptx::log2(sum);
    scale_by(sum == 0 ? 0 : ptx::reciprocal(sum));
  }

  SPANATTN_DEVICE void store(PieceRow to, int width) const {
    for_each_four([&](int round, int column) {
      if (column < width) *reinterpret_cast<float4*>(to.values + column) = four(round);
    });
    if (lane_ == 0) *to.totals = totals_;
  }

  // As the call's result.
  SPANATTN_DEVICE void finish(const ForwardParams& params, int batch, int query, int head) {
    RowTotals totals{{1, 1}, {totals_.log_sum, -INFINITY}, {totals_.peak, 0}, {totals_.excess, 0}};
    totals.add_sinks(params.changes.options.sinks, head, params.scale);
    scale_by(totals.inverse_sum[0]);

    const TokenTensor& out = params.out;
    const int64_t offset = out.offset(batch, query, head);
    const RowNumbers numbers{params, batch, query, head};
    if (params.merges) {
      if (totals.log_sum[0] == -INFINITY) return;
      const MergeWeights weights(totals.lse(0, params.scale), numbers.held_lse());
      const float excess = weights.apply(totals.excess[0], numbers.held_excess());
      for_each_four([&](int round, int column) {
        const float* held = static_cast<const float*>(out.data) + offset + lesser(column, out.size - 4);
        for (int e = 0; e < 4; ++e) values_[round][e] = weights.apply(values_[round][e], held[e]);
      });
      __syncwarp(low_bits(kLanes) << (WarpTeam::member() - lane_));  // all have read the numbers
      if (lane_ == 0) numbers.store(weights.lse, excess);
    } else if (lane_ == 0 && params.has(kLse)) {
      numbers.store(totals, 0);
    }
    for_each_four([&](int round, int column) {
      if (column >= out.size) return;
      if (out.dtype == SPANATTN_FLOAT32) {
        static_cast<float4*>(out.data)[(offset + column) >> 2] = four(round);
      } else {
        static_cast<uint2*>(out.data)[(offset + column) >> 2] =
            out.dtype == SPANATTN_BFLOAT16 ? packed<Element::kBfloat16>(round) : packed<Element::kFloat16>(round);
      }
    });
    const TokenTensor& residual = params.out_residual;
    if (residual.data == nullptr) return;
    for_each_four([&](int round, int column) {
      if (column >= residual.size) return;
      static_cast<uint32_t*>(residual.data)[(residual.offset(batch, query, head) + column) >> 2] =
          out.dtype == SPANATTN_BFLOAT16 ? residuals<Element::kBfloat16>(round) : residuals<Element::kFloat16>(round);
    });
  }

 private:
  static constexpr int kRounds = kColumns / (4 * kLanes);

  // Raises totals_ to the highest of the pieces, and makes theirs relative to its peak. Returns the factor for the sums
  // so far. Peaks are subtracted before they are scaled, since they may be huge.
  template <int kBatch>
  SPANATTN_DEVICE float move_reference(PieceTotals (&pieces)[kBatch], Scale scale) {
    const PieceTotals old = totals_;
#pragma unroll
    for (const PieceTotals& piece : pieces) {
      if (piece.log_sum != -INFINITY) totals_.peak = fmaxf(totals_.peak, piece.peak);
    }
    const auto relative = [&](PieceTotals piece) {
      return piece.log_sum == -INFINITY ? -INFINITY : fmaf(piece.peak - totals_.peak, scale.base2, piece.log_sum);
    };
    const float so_far = relative(old);
    totals_.log_sum = so_far;
#pragma unroll
    for (PieceTotals& piece : pieces) {
      piece.log_sum = relative(piece);
      totals_.log_sum = fmaxf(totals_.log_sum, piece.log_sum);
    }
    return so_far == -INFINITY ? 0 : ptx::exp2(so_far - totals_.log_sum);
  }

  SPANATTN_DEVICE float4 four(int round) const {
    return {values_[round][0], values_[round][1], values_[round][2], values_[round][3]};
  }

  template <Element kElement>
  SPANATTN_DEVICE uint2 packed(int round) const {
    const float4 own = four(round);
    return {ptx::pack<kElement>(own.x, own.y), ptx::pack<kElement>(own.z, own.w)};
  }

  template <Element kElement>
  SPANATTN_DEVICE uint32_t residuals(int round) const {
    const float4 own = four(round);
    return residual_four<kElement>({own.x, own.y}, {own.z, own.w});
  }

  template <class Visit>
  SPANATTN_DEVICE void for_each_four(const Visit& visit) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) visit(round, 4 * (round * kLanes + lane_));
  }

  SPANATTN_DEVICE void scale_by(float factor) {
    totals_.excess *= factor;
    for_each_four([&](int round, int) {
      for (float& value : values_[round]) value *= factor;
    });
  }

  int lane_ = ptx::thread_afresh() % kLanes;  // or its offsets would be kept through a whole job
  float values_[kRounds][4] = {};
  PieceTotals totals_{-FLT_MAX, -INFINITY};
};

}  // namespace spanattn::cuda

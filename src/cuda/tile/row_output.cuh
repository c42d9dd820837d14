// Writing one warp's 16 rows of a forward job from its registers.
#pragma once

#include "cuda/tile/layout.hpp"
#include "cuda/tile/pieces.cuh"

namespace spanattn::cuda {

// `kIsFrugal` is for a warp that has no registers to keep one row's indices for the next.
template <int kColumns, bool kIsFrugal = false>
class RowOutput {
 public:
  using Rows = Accumulator<kColumns>;

  // `tile_row` is the warp's first.
  SPANATTN_DEVICE RowOutput(const ForwardParams& params, const plan::WorkItem& item, int tile_row)
      : params_(params),
        batch_(item.sequence.batch),
        head_(item.head + params.schedule.packed.head_at(tile_row)),
        rows_(item.region.queries.slice(params.schedule.packed.query_at(tile_row), kWarpRows)),
        item_(item),
        is_piece_(WarpTeam::any(item.result >= 0)) {}

  SPANATTN_DEVICE bool is_piece() const { return is_piece_; }
  SPANATTN_DEVICE int head() const { return head_; }
  SPANATTN_DEVICE plan::Interval queries() const { return rows_; }

  // Of the rows that exist.
  SPANATTN_DEVICE bool is_finite(Rows& out) const {
    const RowValues zeros = out.zero_if_finite();
    const uint32_t faults = (zeros[0] != 0 ? 1 : 0) | (zeros[1] != 0 ? 2 : 0);
    return !WarpTeam::any((faults & ((has_row(0) ? 1 : 0) | (has_row(1) ? 2 : 0))) != 0);
  }

  SPANATTN_DEVICE void store_piece(const Rows& out, const RowTotals& totals) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!has_row(row)) continue;
      const PieceRow to = piece_row(params_.results, item_.result, result_row(index_of(row)));
      out.store_row(row, lane_, reinterpret_cast<float2*>(to.values), params_.results.width, make_float2);
      if (lane_ % 4 == 0) *to.totals = {totals.peak[row], totals.log_sum[row], totals.excess[row]};
    }
  }

  // To a float32 out, with the lse.
  template <bool kMayMerge = true>
  SPANATTN_DEVICE void store_wide(Rows& out, const RowTotals& totals) const {
    if (kMayMerge && params_.merges) return merge(out, totals);
    store_from_registers<float2>(out, make_float2);
    store_lse(totals);
  }

  // To a 16-bit out. It is slower than a way through shared memory, which short rows would notice.
  template <Element kElement>
  SPANATTN_DEVICE void store_narrow(const Rows& out) const {
    store_from_registers<uint32_t>(out, [](float low, float high) { return ptx::pack<kElement>(low, high); });
  }

  SPANATTN_DEVICE void store_lse(const RowTotals& totals) const {
    if (!params_.has(kLse)) return;
    numbers_of(rows_.begin + index_of(0))
        .store_both(static_cast<RowResult>(lane_ % 4), totals, rows_.size() - index_of(0));
  }

  // Of a 16-bit out.
  template <Element kElement>
  SPANATTN_DEVICE void store_residuals(const Rows& out) const {
    const TokenTensor& residual = params_.out_residual;
    if (residual.data == nullptr) return;
    const int own_column = 8 * (lane_ % 4);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto* to = static_cast<int8_t*>(residual.data) + residual.offset(batch_, rows_.begin + index_of(row), head_);
      const int columns = has_row(row) ? residual.size - own_column : 0;
#pragma unroll
      for (int first = 0; first < kColumns; first += 32) {
        const uint2 eight = residual_eight<kElement>(out, row, first, lane_);
        if (first < columns) *reinterpret_cast<uint2*>(to + own_column + first) = eight;
      }
    }
  }

  SPANATTN_DEVICE void store_keyless() const {
    if (is_piece()) {
      if (lane_ < rows_.size()) *piece_row(params_.results, item_.result, result_row(lane_)).totals = {0, -INFINITY};
      return;
    }
    if (params_.merges) return;
    if (params_.has(kLse) && lane_ < rows_.size()) numbers_of(rows_.begin + lane_).store({.log_sum = {-INFINITY}}, 0);
    const TokenTensor& out = params_.out;
    const TokenTensor& residual = params_.out_residual;
    const int per_chunk = out.dtype == SPANATTN_FLOAT32 ? 4 : 8;  // of 16 bytes, which divide the size and the strides
    const int chunks = out.size / per_chunk;
    for (int n = lane_; n < rows_.size() * chunks; n += kWarpSize) {
      const int query = rows_.begin + n / chunks;
      const int64_t offset = out.offset(batch_, query, head_);
      static_cast<uint4*>(out.data)[(per_chunk == 4 ? offset >> 2 : offset >> 3) + n % chunks] = {};
      if (residual.data != nullptr)
        static_cast<uint2*>(residual.data)[(residual.offset(batch_, query, head_) >> 3) + n % chunks] = {};
    }
  }

 protected:
  template <class Pair, class MakePair>
  SPANATTN_DEVICE void store_from_registers(const Rows& out, const MakePair& make_pair) const {
    for_own_rows(params_.out, [&](int row, int64_t offset) {
      out.store_row(row, lane_, static_cast<Pair*>(params_.out.data) + (offset >> 1), params_.out.size, make_pair);
    });
  }

  const ForwardParams& params_;
  int lane_ = ptx::lane_afresh();
  int batch_;
  int head_;
  plan::Interval rows_;
  const plan::WorkItem& item_;
  bool is_piece_;

 private:
  SPANATTN_DEVICE int result_row(int index) const {
    return (rows_.begin + index - item_.region.queries.begin) * params_.schedule.packed.count + head_ - item_.head;
  }
  SPANATTN_DEVICE RowNumbers numbers_of(int query) const { return {params_, batch_, query, head_}; }
  SPANATTN_DEVICE int index_of(int own_row) const { return lane_ / 4 + 8 * own_row; }
  SPANATTN_DEVICE bool has_row(int own_row) const { return index_of(own_row) < rows_.size(); }

  // Calls `visit(row, its offset in tensor)` for those of the thread's two rows that exist.
  template <class Visit>
  SPANATTN_DEVICE void for_own_rows(const TokenTensor& tensor, const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (has_row(row)) visit(row, tensor.offset(batch_, rows_.begin + index_of(row), head_));
    }
  }

  // Into a result over other keys; see spanattn_call::merges.
  //
  // All loads come before any store, and none is conditional: the GPU has too few predicates to keep many such loads
  // in flight. Rows and columns that do not exist read the nearest that do.
  SPANATTN_DEVICE void merge(Rows& out, const RowTotals& totals) const {
    if (WarpTeam::any(rows_.empty())) return;
    const int last_pair = params_.out.size / 2 - 1;
    float2* pairs[2];
    // Of one of the two rows, for want of registers: a lane keeps those of row lane % 2.
    Lse lse{};
    float excess = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = lesser(rows_.begin + lane_ / 4 + 8 * row, rows_.end - 1);
      pairs[row] =
          reinterpret_cast<float2*>(static_cast<float*>(params_.out.data) + params_.out.offset(batch_, query, head_));
      const MergeWeights weights(totals.lse(row, params_.scale), numbers_of(query).held_lse());
      const float merged_excess = weights.apply(totals.excess[row], numbers_of(query).held_excess());
      if (lane_ % 2 == row) {
        lse = weights.lse;
        excess = merged_excess;
      }
      if (kColumns > 128 && row == 1) __syncwarp();  // both rows' loads would not fit the registers
      const int first_pair = (kIsFrugal ? ptx::lane_afresh() : lane_) % 4;
#pragma unroll
      for (int n = 0; n < kColumns / 8; ++n) {
        const float2 held = pairs[row][lesser(4 * n + first_pair, last_pair)];
        float* values = out.values + 4 * n + 2 * row;
        values[0] = weights.apply(values[0], held.x);
        values[1] = weights.apply(values[1], held.y);
      }
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!has_row(row) || totals.log_sum[row] == -INFINITY) continue;
      out.store_row(row, lane_, pairs[row], params_.out.size, make_float2);
      if (lane_ % 4 == row) numbers_of(rows_.begin + index_of(row)).store(lse, excess);
    }
  }
};

}  // namespace spanattn::cuda

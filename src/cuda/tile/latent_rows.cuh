// A warp's 16 rows of a RowJob with wide heads. It holds a share of their output's columns.
#pragma once

#include "cuda/pipeline/row_jobs.cuh"
#include "cuda/tile/pieces.cuh"
#include "cuda/tile/softcap.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::cuda {

template <Element kElement, int kColumns>
struct LatentRows {
  SPANATTN_DEVICE void start() {
    out = {};
    softmax.start();
    highest_ = {-INFINITY, -INFINITY};
  }

  // From a tile's raw products to its probabilities. Rescale the output before they are multiplied by V.
  template <int kKeys>
  SPANATTN_DEVICE Rescale exponentiate(const MixedParams& params, const RowJob& job, Accumulator<kKeys>& scores,
                                       plan::CellBits visible) {
    if (params.stored.k_scale.table.rows > 0) scores.scale_rows({job.k_scale, job.k_scale});
    if (params.changes.is_needed) scale_and_cap(params.changes, scores, [](int, const auto&) {});
    if (WarpTeam::any((~(visible.rows[0] & visible.rows[1]) & low_bits(kKeys / 4)) != 0)) scores.hide_all_but(visible);
    const RowValues own = scores.own_maxima();
    highest_ = {fmaxf(highest_[0], own[0]), fmaxf(highest_[1], own[1])};
    const Rescale rescale = softmax.follow(scores, params.scale);
    softmax.add(softmax.exponentiate(scores, params.scale));
    return rescale;
  }

  template <int kKeys>
  SPANATTN_DEVICE void round(const MixedParams& params, const Accumulator<kKeys>& from, Operand<kKeys>& to) {
    from.template round_into<kElement>(to);
    if (params.has(kWeightExcess)) softmax.add_rounded(to);
  }

  SPANATTN_DEVICE void apply(const Rescale& rescale) {
    if (rescale.is_needed) out.scale_rows(rescale.factor);
  }

  // The warp with the first columns also writes the rows' numbers.
  SPANATTN_DEVICE void finish(const MixedParams& params, const RowJob& job, int first_row, int first_column) {
    if (WarpTeam::any(first_row >= job.rows)) return;
    const int lane = ptx::lane_afresh();
    const RowTotals both = softmax.totals();
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int row = first_row + lane / 4 + 8 * own;
      const bool exists = row < job.rows;
      const bool writes_numbers = exists && first_column == 0 && lane % 4 == 0;
      const RowNumbers numbers{params, job.item.sequence.batch, job.query_of(row), job.head_of(row)};
      const float highest = row_max(highest_[own]) * params.scale.natural;
      if (exists && lane % 4 == 0 && params.max_scores.data != nullptr) raise(params.max_scores, numbers, highest);

      RowTotals totals{{both.inverse_sum[own]}, {both.log_sum[own], -INFINITY}, {both.peak[own]}, {both.excess[own]}};
      if (job.item.result < 0) totals.add_sinks(params.changes.options.sinks, numbers.head, params.scale);
      const float factor = totals.inverse_sum[0] * job.v_scale;
      out.for_each([&](float& value, int its_row, int) { value = its_row == own ? value * factor : value; });

      float* wide =
          static_cast<float*>(params.out.data) + params.out.offset(numbers.batch, numbers.query, numbers.head);
      int size = params.out.size;
      if (job.item.result >= 0) {
        const PieceRow to = piece_row(params.results, job.item.result, job.result_row(row));
        if (writes_numbers) *to.totals = {totals.peak[0], totals.log_sum[0], totals.excess[0]};
        wide = to.values;
        size = params.results.width;
      } else if (writes_numbers && params.has(kLse)) {
        numbers.store(totals, 0);
      }
      const int columns = exists ? size - first_column : 0;
      if (WarpTeam::any(job.item.result >= 0) || params.out.dtype == SPANATTN_FLOAT32) {
        out.store_row(own, lane, reinterpret_cast<float2*>(wide + first_column), columns, make_float2);
      } else {
        store_narrow(params, numbers, own, first_column + 8 * (lane % 4), columns - 8 * (lane % 4), lane);
      }
    }
  }

  Accumulator<kColumns> out;
  RowSoftmax<kElement> softmax;

 private:
  // As integers, positive floats rise and negative ones fall.
  SPANATTN_DEVICE static void raise(const TokenTensor& tensor, const RowNumbers& at, float value) {
    float* held = static_cast<float*>(tensor.data) + tensor.offset(at.batch, at.query, at.head);
    if (__float_as_int(value) >= 0) {
      atomicMax(reinterpret_cast<int*>(held), __float_as_int(value));
    } else {
      atomicMin(reinterpret_cast<unsigned*>(held), __float_as_uint(value));
    }
  }

  // A row's four lanes trade, so that each stores eight neighbours of every 32 columns.
  SPANATTN_DEVICE void store_narrow(const MixedParams& params, const RowNumbers& at, int own, int own_column,
                                    int columns, int lane) const {
    auto* to = static_cast<uint16_t*>(params.out.data) + params.out.offset(at.batch, at.query, at.head) + own_column;
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      uint32_t pairs[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float* values = out.values + first / 2 + 4 * n + 2 * own;
        pairs[n] = ptx::pack<kElement>(values[0], values[1]);
      }
#pragma unroll
      for (int trade = 0; trade < 4; ++trade) {
        const int distance = 1 + trade / 2;
        const int low = trade % 2 * (3 - distance);
        const bool is_upper = (lane & distance) != 0;
        const uint32_t got = __shfl_xor_sync(kAllLanes, is_upper ? pairs[low] : pairs[low + distance], distance);
        pairs[low] = is_upper ? got : pairs[low];
        pairs[low + distance] = is_upper ? pairs[low + distance] : got;
      }
      if (first < columns) *reinterpret_cast<uint4*>(to + first) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    const TokenTensor& residual = params.out_residual;
    if (residual.data == nullptr) return;
    auto* bytes = static_cast<int8_t*>(residual.data) + residual.offset(at.batch, at.query, at.head) + own_column;
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      const uint2 eight = residual_eight<kElement>(out, own, first, lane);
      if (first < columns) *reinterpret_cast<uint2*>(bytes + first) = eight;
    }
  }

  RowValues highest_;  // of this thread's scores
};

}  // namespace spanattn::cuda

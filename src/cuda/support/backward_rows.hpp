// The backward pass's scratch for each query, and the passes before and after its main kernel.
#pragma once

#include "core/kernel.hpp"
#include "core/problem.hpp"
#include "cuda/tile/layout.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// The backward kernels hold P times 2 to this power: in float16 a long row's probabilities would be subnormal.
constexpr int probability_binades(int dtype) { return dtype == SPANATTN_FLOAT16 ? 14 : 0; }
constexpr float probability_unit(int dtype) { return 1.0F / static_cast<float>(1 << probability_binades(dtype)); }

// In that unit, P = exp2((q.k - peak) * scale * log2(e) - offset), and dS = P (dP * unit - delta).
struct alignas(16) RowStatistics {
  float offset;  // infinite for a query that saw no key
  float delta;
  float peak;    // 0 but for scores too large for an lse in one float
  float excess;  // spanattn_call::weight_excess
};

// Brings together the four of each 16 columns that one thread holds of a fragment's row.
SPANATTN_HD int position_among_sixteen(int column) { return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2; }

// A bit for each of the 16 queries from `first_query` that lie in `queries`.
SPANATTN_HD uint32_t stretch_members(plan::Interval queries, int first_query) {
  const auto below = [&](int query) { return low_bits(clamp_to(int64_t{query} - first_query, 0, kWarpRows)); };
  return below(queries.end) & ~below(queries.begin);
}

struct QueryRows {
  static constexpr int kSlabColumns = 32;

  QueryRows(const TokenTensor& q, int columns, DqLayout layout, bool notes_written, Arena& workspace)
      : statistics(workspace.take<RowStatistics>(q.vectors())),
        batch(q.batch),
        heads(q.heads),
        queries(q.tokens),
        columns(columns),
        width(ceil_div(columns, kPanelColumns) * kPanelColumns),
        layout(layout) {
    dq_sums = workspace.take<float>(q.vectors() * width);
    if (notes_written) written = workspace.take<uint32_t>(count_stretches());
  }

  [[nodiscard]] SPANATTN_HD int64_t count_stretches() const {
    return int64_t{batch} * ceil_div(queries, kWarpRows) * heads;
  }

  [[nodiscard]] SPANATTN_HD uint32_t* written_at(int row, int head, int first_query) const {
    return written + (int64_t{row} * ceil_div(queries, kWarpRows) + first_query / kWarpRows) * heads + head;
  }

  [[nodiscard]] SPANATTN_HD int64_t index(int row, int head, int query) const {
    return (int64_t{row} * heads + head) * queries + query;
  }

  // With DqLayout::kSlabs, for copies of whole rows: the query's part of the slab that holds `column`; the next query's
  // follows at once. DqLayout::kSixteens has slabs of 16 columns, where atomics from registers fill whole cache lines.
  template <int kColumns = kSlabColumns>
  [[nodiscard]] SPANATTN_HD float* dq_slab(int row, int head, int query, int column) const {
    const int64_t slab = static_cast<unsigned>(column) / kColumns;
    return dq_sums + index(row, head, 0) * width + (slab * queries + query) * kColumns;
  }

  // Added to a query, it gives dq_slab() of the next head. It is even.
  template <int kColumns>
  [[nodiscard]] SPANATTN_HD int head_distance() const {
    return width / kColumns * queries;
  }

  // Where a slab's first or second 16 columns start. Odd queries swap them, so that two rows fill different banks of
  // shared memory.
  SPANATTN_HD static int sixteen_at(int n, int query) { return 16 * (n ^ (query & 1)); }

  // With DqLayout::kFours, for atomics from registers: every other column of eight lies together, and then the same for
  // the next query, so that a fragment's register is 128 contiguous bytes. This is the four that `column` starts.
  // `head_index` is index() of the head's first query.
  [[nodiscard]] SPANATTN_HD float* dq_four(int64_t head_index, int query, int column) const {
    return dq_sums + head_index * width + (int64_t{column / 8 * 2 + column % 2} * queries + query) * 4;
  }

  RowStatistics* statistics;  // [batch, heads, queries]
  float* dq_sums = nullptr;   // not yet scaled
  // [batch, stretches, heads], zero at first: stretch_members() of the queries whose dQ a kernel has written whole.
  // Null if none may.
  uint32_t* written = nullptr;
  int batch;
  int heads;
  int queries;
  int columns;  // that have sums: a multiple of 32, up to 256; 0 if no query needs any
  int width;    // that have room
  DqLayout layout;
};

// Both numbers are 1 if `unless` is given and points to anything but 0.
struct PeakFactor {
  float of_saved;  // from the forward pass's peak to the backward kernel's
  float to_score;  // from the backward kernel's to a score
  const int* unless = nullptr;
};

// What the statistics come from. These tensors and the next are those of the route::BackwardWorkspace.
struct RowSources {
  TokenTensor out, out_residual, weight_excess, dout, lse, lse_parts, lse_residual, dlse;
  PeakFactor peak_factor;
};

struct DqTarget {
  TokenTensor tensor;
  float scale;
  bool accumulates;
};

// The first writes the statistics and clears the sums, and the second rounds the sums. Both leave out the queries whose
// dQ has been written.
void prepare_rows(const Problem& problem, const RowSources& from, const QueryRows& rows);
void finish_dq(const Problem& problem, const QueryRows& rows, const DqTarget& to);

// Does nothing unless the problem wants that gradient.
void write_dsinks(const Problem& problem, const QueryRows& rows);

}  // namespace spanattn::cuda

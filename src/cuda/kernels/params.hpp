// What the host hands to an attention kernel of any architecture. The tensors are those of route/workspace.hpp.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/quantised.hpp"
#include "cuda/kernels/score_changes.hpp"
#include "cuda/pipeline/schedule.hpp"
#include "cuda/support/backward_rows.hpp"
#include "plan/decoding.hpp"

namespace spanattn::cuda {

// As in RowTotals.
struct alignas(16) PieceTotals {
  float peak;
  float log_sum;
  float excess;
};

// The results of pieces of rows, normalised and in float32, until they are merged.
struct PieceResults {
  PieceResults() = default;
  PieceResults(int64_t count, int rows, int value_size, Arena& workspace)
      : rows(rows),
        width(width_for(value_size)),
        values(workspace.take<float>(count * rows * width)),
        totals(workspace.take<PieceTotals>(count * rows)) {}

  static int width_for(int size) { return ceil_div(size, 8) * 8; }

  int rows = 0;  // of each; forward they are [queries, heads]
  int width = 0;
  float* values = nullptr;
  PieceTotals* totals = nullptr;
};

struct ForwardParams {
  TokenTensor q, k, v, out, lse, lse_parts, out_residual, weight_excess, lse_residual;
  bool merges;
  Pages pages;
  PieceResults results;
  Scale scale;  // its sign is in q
  Schedule schedule;
  ScoreChanges changes;
};

// Of the schedule it has only the plan.
struct DecodeParams : ForwardParams {
  plan::Decoding decoding;
  plan::Split* splits;  // null if no sequence can be cut
  int split_count;
};

// Of k and v it reads only these.
struct EightBitParams : ForwardParams {
  QuantisedKeys quantised;
};

struct BackwardParams {
  TokenTensor q, k, v, dout, dk, dv;
  QueryRows rows;
  int* dq_marks;  // null unless deterministic: [heads, a job's marks, rows of the plan], zero at first; see DqTurn
  float dk_scale;
  bool accumulates;
  // Of the last wave, which is cut only where the host knows every ticket. The results are [pieces, a tile's keys, 1,
  // size].
  plan::LastWave::Cut cut{.whole_tickets = INT32_MAX, .pieces = 1};
  TokenTensor dk_results, dv_results;
  Scale scale;
  Schedule schedule;
  ScoreChanges changes;
};

}  // namespace spanattn::cuda

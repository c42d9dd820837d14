// What the host hands to an attention kernel of any architecture. The tensors are those of route/workspace.hpp.
#pragma once

#include "core/problem.hpp"
#include "core/stored_keys.hpp"
#include "cuda/kernels/quantised.hpp"
#include "cuda/kernels/score_changes.hpp"
#include "cuda/pipeline/schedule.hpp"
#include "cuda/pipeline/side_passes.hpp"
#include "cuda/support/backward_rows.hpp"
#include "plan/decoding.hpp"
#include "plan/divisor.hpp"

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

// The results that hold one number, or two, for each query and head: one for each of the lanes that share a row.
enum RowResult : uint8_t { kLse, kLseParts, kWeightExcess, kLseResidual, kRowResults };

struct ForwardParams {
  TokenTensor q, k, v, out, out_residual, numbers[kRowResults];
  bool merges;
  Pages pages;
  PieceResults results;
  Scale scale;  // its sign is in q
  Schedule schedule;
  ScoreChanges changes;

  [[nodiscard]] SPANATTN_HD bool has(RowResult result) const { return numbers[result].data != nullptr; }
};

// Where a kernel with mixed rows finds its jobs.
enum class Walk : uint8_t {
  kShares,  // of plan::Decoding
  kRows,    // of a batch, each cut alike
  kTickets,
  kLists,
};

// Unless it takes tickets, it has only the plan of the schedule.
struct MixedParams : ForwardParams {
  Walk walk;
  plan::Decoding decoding;  // with lists, for its packs of heads
  plan::Split* splits;      // null if no sequence or list can be cut
  int split_count;
  Listing listing;
  plan::EvenCut even_cut;
  StoredKeys stored;
  TokenTensor max_scores;
};

// Of k and v it reads only these.
struct EightBitParams : ForwardParams {
  QuantisedKeys quantised;
};

struct BackwardParams {
  TokenTensor q, k, v, dout, dk, dv;
  QueryRows rows;
  RowSources sources;
  DqTarget dq;           // its scale serves dK too, and where it accumulates all three gradients do
  bool owners_write_dq;  // a block that has all of a sequence's keys does, without sums
  int* dq_marks;  // null unless deterministic: [heads, a job's marks, rows of the plan], zero at first; see DqTurn
  // Null unless dk and dv are float32 sums of several tickets: [rows of the plan, key heads], zero at first; see
  // RelayLeg.
  int* relay_counts;
  Divisor ticket_heads;
  float value_factor;  // from P as it is held to the weight of a value; without dropout, probability_unit()
  // Of the last wave, which is cut only where the host knows every ticket. The results are [pieces, a tile's keys, 1,
  // size].
  plan::LastWave::Cut cut{.whole_tickets = INT32_MAX, .pieces = 1};
  TokenTensor dk_results, dv_results;
  Scale scale;
  Schedule schedule;
  ScoreChanges changes;
  SidePasses side;
};

// Its dk and dv are contiguous float32 sums, and not yet scaled. Of the schedule it has only the plan's batch.
struct ListedBackwardParams : BackwardParams {
  plan::Decoding decoding;  // for its band and its packs of heads
  Listing listing;
};

}  // namespace spanattn::cuda

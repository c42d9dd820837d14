// The border between the code that walks plans, which is compiled once, and the arithmetic in simd/, which is compiled
// for each instruction-set level.
//
// As in the plan, a job owns rows and visits columns: queries and keys in the forward pass, keys and queries in the
// backward pass.
#pragma once

#include "core/problem.hpp"
#include "plan/plan.hpp"

namespace spanattn::cpu {

inline constexpr int kMaxHeadSize = 576;
inline constexpr int kTileRows = 256;
inline constexpr int kTileColumns = 128;
inline constexpr int kMaxBundle = 4;  // forward jobs that a thread runs side by side, to pack their keys once

// Bit n is a tile's column n.
using ColumnBits = unsigned __int128;

// Row r is the token r / heads.size() of the head r % heads.size(), so that a few queries of heads that share their
// keys fill vectors together.
struct Rows {
  plan::Sequence sequence;
  plan::Interval tokens;
  plan::Interval heads;

  [[nodiscard]] int count() const { return tokens.size() * heads.size(); }
};

struct Tile {
  plan::Interval columns;
  plan::Interval next_columns;          // of the tile that follows, if any
  const ColumnBits* visible = nullptr;  // for each of the rows' tokens; null if all cells are
  bool adds_masks = false;              // whether additive masks may be other than zero
  // Where each of those columns lies in a paged cache; null without one.
  const Pages::Place* places = nullptr;
  const Pages::Place* next_places = nullptr;
};

// Runs jobs one after another, each from begin() to finish() or save().
class ForwardRows {
 public:
  virtual ~ForwardRows();

  virtual void begin(const Rows& rows) = 0;
  // Its keys must be the last that were packed.
  virtual void attend(const Tile& tile) = 0;
  // A partial result, over some of the keys, has partial_size() numbers for each row.
  virtual void save(float* partial) const = 0;
  virtual void merge(const float* partial) = 0;
  virtual void finish() = 0;

  static int partial_size(const Problem& problem) { return problem.v.size + 3; }
};

// One thread's state, which that thread makes and destroys.
class ForwardKernel {
 public:
  virtual ~ForwardKernel();

  virtual ForwardRows& member(int index) = 0;
  // For that member and then others, so many in all.
  virtual void pack(int index, const Tile& tile, int members) = 0;
};

// A query's probabilities are exp(score - peak) / 2^log2_total.
struct QueryStatistics {
  float peak;  // +inf if it saw no key
  float log2_total;
  float delta;  // sum(P dP) - dlse
};

// The backward pass's workspace. The arrays are [batch, heads, queries].
struct QuerySums {
  QueryStatistics* statistics = nullptr;
  float* dq = nullptr;  // unscaled, in vectors of dq_pitch numbers
  int dq_pitch = 0;

  [[gnu::always_inline]] static int64_t index_of(const Problem& problem, int batch, int head, int query) {
    return (int64_t{batch} * problem.q.heads + head) * problem.q.tokens + query;
  }

  [[nodiscard]] float* dq_of(const Problem& problem, int batch, int head, int query) const {
    return dq + index_of(problem, batch, head, query) * dq_pitch;
  }
};

class BackwardKernel {
 public:
  virtual ~BackwardKernel();

  // Before and after all jobs that see them, for at most kTileColumns queries. `dq` holds their sums meanwhile.
  virtual void begin_queries(int batch, int head, plan::Interval queries, float* dq) = 0;
  virtual void finish_queries(int batch, int head, plan::Interval queries, const float* dq) = 0;

  // `rows` have one key head.
  virtual void begin(const Rows& rows) = 0;
  virtual void differentiate(const Tile& tile, int head) = 0;
  // Adds the last tile's share to its queries' sums, which other jobs may add to as well.
  virtual void add_to_dq(float* dq) = 0;
  virtual void finish() = 0;
};

struct ListedCell {
  float weight;
  float dscore;
};

// It stands for BackwardKernel's jobs where each query lists its keys.
class ListedKernel {
 public:
  virtual ~ListedKernel();

  // `rows` have one query.
  virtual void begin(const Rows& rows) = 0;
  // For at most kTileColumns keys. The cells are [keys, rows].
  virtual void differentiate(const int* keys, int count, ListedCell* cells) = 0;
};

// What a level's build exports. The caller owns the kernels: a smart pointer here would be code that the builds share,
// of which the linker keeps any one copy.
struct Kernels {
  ForwardKernel* (*new_forward)(const Problem& problem);
  BackwardKernel* (*new_backward)(const Problem& problem, const QuerySums& sums);
  ListedKernel* (*new_listed)(const Problem& problem, const QuerySums& sums);
};

}  // namespace spanattn::cpu

// A mask as the planner and the kernels read it: sequences, a band inside each, and a pattern on top.
#pragma once

#include <vector>

#include "plan/numbers.hpp"
#include "plan/region.hpp"

namespace spanattn::plan {

// A strided vector of the caller's int32 or int64 values.
struct Integers {
  const void* data = nullptr;
  int64_t stride = 0;
  bool is_wide = false;

  bool operator==(const Integers&) const = default;
  SPANATTN_HD explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] SPANATTN_HD const void* address(int64_t index) const {
    return static_cast<const int32_t*>(data) + index * stride * (is_wide ? 2 : 1);
  }
  SPANATTN_HD int64_t operator[](int64_t index) const {
    return is_wide ? static_cast<const int64_t*>(data)[index * stride]
                   : static_cast<const int32_t*>(data)[index * stride];
  }
};

inline constexpr int kShortTokens = 32;

// A call may hold only a part of a sequence, or none of it. All intervals count along the call's own token axes.
struct Sequence {
  int batch = 0;
  Interval queries;
  Interval keys;
  int index = 0;  // its batch row, or its place among the packed sequences
  // Not clipped to the call, so they may begin below 0. Bands, ALiBi and dropout measure from these.
  Interval whole_queries;
  Interval whole_keys;

  [[nodiscard]] SPANATTN_HD bool is_short() const { return greater(queries.size(), keys.size()) <= kShortTokens; }
};

// Bounds on j - i inside each sequence, measured from the diagonals through two of its corners.
struct Band {
  struct Bounds {
    int lower = -kMaxTokens;
    int upper = kMaxTokens;
    bool operator==(const Bounds&) const = default;
  };
  Bounds top_left;
  Bounds bottom_right;

  bool operator==(const Band&) const = default;

  [[nodiscard]] SPANATTN_HD Region within(const Sequence& sequence) const {
    const int64_t first = int64_t{sequence.whole_keys.begin} - sequence.whole_queries.begin;
    const int64_t last = int64_t{sequence.whole_keys.end} - sequence.whole_queries.end;
    return {sequence.queries, sequence.keys,
            clamp_to(greater(first + top_left.lower, last + bottom_right.lower), -kMaxTokens, kMaxTokens),
            clamp_to(lesser(first + top_left.upper, last + bottom_right.upper), -kMaxTokens, kMaxTokens)};
  }
};

// One byte a block. A stride is zero along an axis that the map is shared over.
struct BlockMap {
  const uint8_t* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;
  TileShape block;
  int first_query = 0;  // the call's, on the map's token axes
  int first_key = 0;

  [[nodiscard]] SPANATTN_HD int row_of(int query) const { return (first_query + query) / block.queries; }
  [[nodiscard]] SPANATTN_HD int column_of(int key) const { return (first_key + key) / block.keys; }
  [[nodiscard]] SPANATTN_HD const uint8_t* row(int batch, int head, int block_row) const {
    return data + batch * batch_stride + head * head_stride + block_row * query_stride;
  }
};

inline constexpr int kMaxDenseMasks = 4;

struct Leaf {
  enum class Kind : uint8_t {
    kBand,
    kSpans,  // the spans that carry this leaf's index
    kBlocks,
    kDense,
    kDocuments,
    kBits,
    kOpaque,  // nothing is known: every tile is partial
  };
  Kind kind = Kind::kOpaque;
  uint8_t ordinal = 0;  // among the geometry's dense masks, or among its documents
  bool has_wide_ids = false;
  bool is_transposed = false;
  Band band;
  uint32_t record_count = 0;
  // For documents, the ids: `key_stride` counts them, and `batch_stride` bytes. For bits, the map of regions, in bytes.
  BlockMap blocks;
  const int32_t* records = nullptr;
};

// An expression of & and | over leaves, in postfix. It is evaluated over key ranges, over tiles and over cells.
struct Pattern {
  // Operands are ordered deepest first, so that 15 leaves never need more than the four values of evaluate().
  static constexpr int kMaxLeaves = 15;
  enum class Step : uint8_t { kNextLeaf, kAnd, kOr };

  int step_count = 0;
  Step steps[2 * kMaxLeaves - 1] = {};
  Leaf leaves[kMaxLeaves];

  [[nodiscard]] SPANATTN_HD bool empty() const { return step_count == 0; }
  [[nodiscard]] SPANATTN_HD int leaf_count() const { return (step_count + 1) / 2; }

  // `value_of(leaf, its index)` gives a value that has & and |.
  template <class ValueOf>
  [[nodiscard]] SPANATTN_HD auto evaluate(const ValueOf& value_of) const {
    // A stack that shifts: indexing it would push it out of a GPU's registers.
    decltype(value_of(leaves[0], 0)) top{}, second{}, third{}, fourth{};
    for (int step = 0, leaf = 0; step < step_count; ++step) {
      if (steps[step] == Step::kNextLeaf) {
        fourth = third;
        third = second;
        second = top;
        top = value_of(leaves[leaf], leaf);
        ++leaf;
      } else {
        top = steps[step] == Step::kAnd ? top & second : top | second;
        second = third;
        third = fourth;
      }
    }
    return top;
  }
};

// How the batch is cut into sequences. With no tensors each batch row is one.
struct Batch {
  int rows = 0;
  int queries = 0;
  int keys = 0;
  int packed_sequences = 0;
  bool is_packed = false;
  Integers q_bounds;  // offsets if packed, otherwise lengths
  Integers k_bounds;
  // The whole problem's token axes, which the bounds and the caller's spans count along, on the call's own.
  Interval whole_queries;
  Interval whole_keys;

  [[nodiscard]] SPANATTN_HD bool is_uniform() const { return !q_bounds && !k_bounds; }
  // At least 1.
  [[nodiscard]] int sequences_a_row() const { return is_packed ? greater(packed_sequences, 1) : 1; }
  // The sequences, and the stretches of queries outside them.
  [[nodiscard]] SPANATTN_HD int segments() const { return is_packed ? packed_sequences + 2 : 2 * rows; }

  [[nodiscard]] SPANATTN_HD Sequence uniform_sequence(int row) const {
    return {row, {0, queries}, {0, keys}, row, whole_queries, whole_keys};
  }
};

// One of the caller's lists of spans, as given.
struct SpanSource {
  Integers q_begin, q_end, k_begin, k_end, kinds;
  int count = 0;
  int leaf = 0;
  bool is_transposed = false;
};

struct Geometry {
  Batch batch;
  int heads = 0;
  Band band;
  Pattern pattern;
  std::vector<SpanSource> span_sources;
  std::vector<CellTensor> dense_masks;
  int document_leaves = 0;
  bool is_exact = true;  // false if an opaque leaf stands in for part of the mask

  // Whether all rows of a sequence visit the same tiles, and whether those of the whole batch do.
  [[nodiscard]] bool has_equal_tiles() const { return band == Band{} && pattern.empty(); }
  [[nodiscard]] bool has_equal_jobs() const { return has_equal_tiles() && batch.is_uniform(); }

  // The same cells with queries and keys exchanged: what a pass that owns key tiles plans.
  [[nodiscard]] Geometry transposed() const;
};

}  // namespace spanattn::plan

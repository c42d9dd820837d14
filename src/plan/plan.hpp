// What a plan holds, and where. It has no pointers inside, and its size follows from shapes alone.
//
// A segment is a sequence, or a stretch of queries outside every sequence. A row is one query tile of a segment. A
// row's strips say which key tiles the pattern touches, 32 tiles to a word.
#pragma once

#include <cstddef>

#include "plan/dense.hpp"
#include "plan/geometry.hpp"

namespace spanattn::plan {

inline constexpr int kTilesPerWord = 32;

// "Longest first" holds among this many neighbours. Sorting further would scatter a long row's keys out of the cache.
inline constexpr int kSortWindow = 256;

struct Segment {
  Sequence sequence;
  int first_row = 0;
  int first_long_row = 0;  // as if short sequences had none
};

struct alignas(16) Span {
  Region region;
  int leaf = 0;
};

// A range of Plan::span_ids.
struct SpanList {
  uint32_t first = 0;
  int count = 0;

  SPANATTN_HD bool operator==(const SpanList& other) const { return first == other.first && count == other.count; }
};

// Consecutive words that are alike.
struct Strip {
  Interval words;
  uint32_t visit = 0;
  uint32_t partial = 0;  // the visited tiles whose cells must be tested
  SpanList spans;        // holds every span that touches a partial tile
};

struct alignas(16) Row {
  int64_t first_strip = 0;
  int strip_count = 0;
  int tile_count = 0;
};

// Summed over the spans, by the logarithm of a bin's side: how many more ids they would put in the bins than one each,
// and how many more again if the rows of bins had such columns.
struct SpanTally {
  static constexpr int kShifts = 32;

  uint64_t more_in_rows[kShifts];
  uint64_t more_in_columns[kShifts];
  uint64_t listed;  // the ids that strips have asked for
};

struct Plan {
  // A list this short is tested as it is, one span a lane.
  static constexpr int kShortList = 32;

  Plan() = default;
  // Lays the plan out in `memory`, which may be null to learn `bytes`. Fills nothing in.
  Plan(const Geometry& geometry, TileShape tile, void* memory);

  Batch batch;
  TileShape tile;
  size_t bytes = 0;
  int64_t max_rows = 0;      // of the whole batch
  int decoded_queries = 0;   // segments with no more than these get no rows; see Decoding
  bool skips_short = false;  // for this reader, short sequences have no rows; the plan's memory is the same

  // Null for a uniform batch. Longest first; one more entry ends the last one's rows.
  int segment_count = 0;
  Segment* segments = nullptr;
  Sequence* unsorted_sequences = nullptr;

  // Null without a pattern. Indexed [pattern head][pattern row]: heads and batch rows that see the same share them.
  int pattern_heads = 0;
  int64_t pattern_rows = 0;
  bool shares_batch_rows = false;
  int strips_per_row = 0;  // 0 if all of a segment's rows see the same, and always share their strips
  // For groups of rows that a segment's start or end cuts short: two runs a head, after the rows' own strips.
  int64_t first_spare = 0;
  int64_t spare_count = 0;  // in a run; 0 if no row can need to share
  Row* rows = nullptr;
  int* row_order = nullptr;  // per segment, its query tiles from longest to shortest
  Strip* strips = nullptr;

  int span_count = 0;
  Span* spans = nullptr;
  // Three parts: every span; the bins' lists; the strips' lists. A strip whose list does not fit uses its bins'.
  uint32_t* span_ids = nullptr;
  uint32_t list_capacity = 0;  // of the second part, and of the third; at least twice span_count
  int bin_count = 0;           // the most that a BinGrid can have; none if all spans make a short list
  SpanTally* span_tally = nullptr;
  uint64_t* bin_ends = nullptr;

  DenseBits dense[kMaxDenseMasks];
  int* masks_add = nullptr;  // whether a dense mask shows a cell that is not zero; null without dense masks

  Interval* documents = nullptr;  // [leaves of documents, document_rows, queries]: the keys of a query's own
  int document_rows = 0;          // 1 if all batch rows have the same

  [[nodiscard]] SPANATTN_HD Interval& document_of(const Leaf& leaf, int row, int query) const {
    return documents[(int64_t{leaf.ordinal} * document_rows + lesser(row, document_rows - 1)) * batch.queries + query];
  }

  [[nodiscard]] bool may_share_strips() const { return spare_count > 0; }
  [[nodiscard]] bool always_shares_strips() const { return may_share_strips() && strips_per_row == 0; }
  [[nodiscard]] SPANATTN_HD int word_keys() const { return kTilesPerWord * tile.keys; }

  [[nodiscard]] SPANATTN_HD int64_t row_index(const Segment& segment, int head) const {
    return (pattern_heads > 1 ? head * pattern_rows : 0) + (shares_batch_rows ? 0 : segment.first_row);
  }
};

}  // namespace spanattn::plan

#include "plan/plan.hpp"

#include <algorithm>
#include <span>

#include "plan/arena.hpp"
#include "plan/bit_tree.hpp"

namespace spanattn::plan {
namespace {

// Few masks give a row more distinct words than this, unless they are themselves as large.
constexpr int64_t kUsualStrips = 64;
// Up to this many, strips of each row's own cost less than the launches that share them.
constexpr int64_t kFewStrips = 8;

// The distinct entries of a block map or a dense mask, for one batch row and head.
struct MapSize {
  int64_t rows = 1;
  int64_t columns = 1;
};

MapSize size_of(const Geometry& geometry, const Leaf& leaf) {
  const Batch& batch = geometry.batch;
  if (leaf.kind == Leaf::Kind::kDense) {
    const CellTensor& mask = geometry.dense_masks[leaf.ordinal];
    return {mask.query_stride == 0 ? 1 : batch.queries, mask.key_stride == 0 ? 1 : batch.keys};
  }
  const BlockMap& map = leaf.blocks;
  const auto count = [](int first, int tokens, int block) {
    return int64_t{KeyTiles{{0, first + tokens}, block}.touching({first, first + tokens}).size()};
  };
  return {map.query_stride == 0 ? 1 : count(map.first_query, batch.queries, map.block.queries),
          map.key_stride == 0 ? 1 : count(map.first_key, batch.keys, map.block.keys)};
}

// The most words that the band lets a row touch.
int64_t words_in_band(const Geometry& geometry, const Plan& plan) {
  const auto width = [](const auto& bounds) { return std::max<int64_t>(int64_t{bounds.upper} - bounds.lower, 0); };
  const int64_t keys = std::min(width(geometry.band.top_left), width(geometry.band.bottom_right)) + plan.tile.queries;
  return std::min<int64_t>(ceil_div<int64_t>(keys, plan.word_keys()) + 1, ceil_div(plan.batch.keys, plan.word_keys()));
}

// The most strips that a row can need, and those that it gets.
struct StripCounts {
  int64_t most = 0;
  int64_t own = 0;
};

StripCounts count_strips(const Geometry& geometry, const Plan& plan) {
  // An edge changes its own word and the next, and lies at one tile for the touched and at another for the full.
  constexpr int64_t kStripsPerEdge = 4;
  int64_t edges = plan.bin_count > 0 ? kMaxTokens : 2 + 2 * plan.span_count;
  int64_t entries = plan.span_count;
  bool rows_differ = false;
  for (const Leaf& leaf : std::span(geometry.pattern.leaves, geometry.pattern.leaf_count())) {
    if (leaf.kind == Leaf::Kind::kBlocks || leaf.kind == Leaf::Kind::kDense) {
      const MapSize size = size_of(geometry, leaf);
      edges += std::max<int64_t>(size.columns - 1, 0);
      entries = std::max(entries, size.rows > 1 && size.columns > 1 ? size.rows * size.columns : 0);
      rows_differ = rows_differ || size.rows > 1;
    } else if (leaf.kind == Leaf::Kind::kBits) {
      // A region's record can give each of its rows of squares two strips.
      const int64_t planes = int64_t{leaf.blocks.batch_stride != 0 ? plan.batch.rows : 1} * plan.pattern_heads;
      edges = kMaxTokens;
      entries = std::max(entries, int64_t{2} * BitTree::kSquaresASide * leaf.record_count / planes);
      rows_differ = true;
    } else if (leaf.kind != Leaf::Kind::kOpaque) {
      edges += leaf.kind == Leaf::Kind::kSpans ? 0 : 2;
      rows_differ = true;
    }
  }
  const int64_t most = std::min(words_in_band(geometry, plan), kStripsPerEdge * edges);
  if (!rows_differ && most > kFewStrips) return {most, 0};
  return {most, std::min(most, kUsualStrips + entries / std::max(ceil_div(plan.batch.queries, plan.tile.queries), 1))};
}

// Blocks fit the finest bins. Taller and wider spans get coarser ones, however many there are.
uint32_t count_listed_ids(int64_t spans, int64_t query_tiles) {
  const int64_t usual = 4 * spans + 64 * query_tiles + (int64_t{1} << 18);
  return static_cast<uint32_t>(std::min({spans * (query_tiles + 4), usual, (int64_t{UINT32_MAX} - spans) / 2}));
}

DenseBits take_bits(const Geometry& geometry, const CellTensor& mask, Arena& arena) {
  const auto distinct = [](int size, int64_t stride) { return stride == 0 ? std::min(size, 1) : size; };
  DenseBits bits{.batch = distinct(geometry.batch.rows, mask.batch_stride),
                 .heads = distinct(geometry.heads, mask.head_stride),
                 .queries = distinct(geometry.batch.queries, mask.query_stride),
                 .keys = distinct(geometry.batch.keys, mask.key_stride)};
  bits.words = arena.take<uint32_t>(bits.planes() * bits.key_words() * bits.queries);
  bits.squares = arena.take<uint8_t>(bits.square_count());
  return bits;
}

}  // namespace

Plan::Plan(const Geometry& geometry, TileShape tile, void* memory) : batch(geometry.batch), tile(tile) {
  Arena arena(memory);
  const int query_tiles = ceil_div(batch.queries, tile.queries);
  max_rows = int64_t{batch.rows} * query_tiles;
  if (!batch.is_uniform()) {
    segment_count = batch.segments();
    max_rows = std::min(max_rows + segment_count, int64_t{batch.rows} * batch.queries);
    segments = arena.take<Segment>(segment_count + 1);
    unsorted_sequences = arena.take<Sequence>(segment_count);
  }

  for (const SpanSource& source : geometry.span_sources) span_count += source.count;
  if (span_count > kShortList) {
    list_capacity = count_listed_ids(span_count, query_tiles);
    bin_count = std::max({query_tiles, static_cast<int>(list_capacity / (2 * kShortList)), 1});
    span_tally = arena.take<SpanTally>(1);
    bin_ends = arena.take<uint64_t>(bin_count);
  }
  spans = arena.take<Span>(span_count);
  span_ids = arena.take<uint32_t>(span_count + 2 * int64_t{list_capacity});

  // Without batch rows or heads a block map has no memory to read.
  if (!geometry.pattern.empty() && batch.rows > 0 && geometry.heads > 0) {
    const std::span leaves(geometry.pattern.leaves, geometry.pattern.leaf_count());
    const auto any_leaf = [&](auto test) { return std::ranges::any_of(leaves, test); };
    const auto any_map = [&](auto test) {
      return any_leaf([&](const Leaf& leaf) { return test(leaf.blocks); }) ||
             std::ranges::any_of(geometry.dense_masks, test);
    };
    pattern_heads = any_map([](const auto& map) { return map.head_stride != 0; }) ? geometry.heads : 1;
    shares_batch_rows = batch.is_uniform() && !any_map([](const auto& map) { return map.batch_stride != 0; });
    if (geometry.document_leaves > 0) {
      const auto has_rows = [](const Leaf& leaf) {
        return leaf.kind == Leaf::Kind::kDocuments && leaf.blocks.batch_stride != 0;
      };
      document_rows = any_leaf(has_rows) ? batch.rows : 1;
      documents = arena.take<Interval>(int64_t{geometry.document_leaves} * document_rows * batch.queries);
    }
    pattern_rows = shares_batch_rows ? query_tiles : max_rows;
    const StripCounts counts = count_strips(geometry, *this);
    strips_per_row = static_cast<int>(counts.own);
    first_spare = pattern_heads * pattern_rows * strips_per_row;
    if (counts.own < counts.most) {
      const int64_t words = ceil_div(batch.keys, word_keys());
      spare_count = batch.is_packed ? words + segment_count : words * (shares_batch_rows ? 1 : batch.rows);
    }
    rows = arena.take<Row>(pattern_heads * pattern_rows);
    row_order = arena.take<int>(pattern_heads * pattern_rows);
    strips = arena.take<Strip>(first_spare + 2 * spare_count * pattern_heads);
  }

  for (size_t n = 0; n < geometry.dense_masks.size(); ++n)
    dense[n] = take_bits(geometry, geometry.dense_masks[n], arena);
  if (!geometry.dense_masks.empty()) masks_add = arena.take<int>(1);

  bytes = arena.used();
}

}  // namespace spanattn::plan

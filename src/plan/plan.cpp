#include "plan/plan.hpp"

#include <algorithm>
#include <span>

#include "plan/arena.hpp"

namespace spanattn::plan {
namespace {

// Spans and bands seldom give a row more distinct words than this; one that has more ends in an all-partial strip.
constexpr int kGuessedStrips = 64;

// A span is listed once for each bin that it touches. Short lists fit whatever their heights; long ones are of blocks.
uint32_t guess_list_capacity(int64_t spans, int64_t bins) {
  const int64_t guess = 4 * spans + 64 * bins + (int64_t{1} << 18);
  return static_cast<uint32_t>(std::min({spans * bins, guess, (int64_t{UINT32_MAX} - spans) / 2}));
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
    pattern_rows = shares_batch_rows ? query_tiles : max_rows;
    strips_per_row = ceil_div(ceil_div(batch.keys, tile.keys), kTilesPerWord);
    if (geometry.dense_masks.empty() && !any_leaf([](const Leaf& leaf) { return leaf.kind == Leaf::Kind::kBlocks; })) {
      strips_per_row = std::min(strips_per_row, kGuessedStrips);
    }
    rows = arena.take<Row>(pattern_heads * pattern_rows);
    row_order = arena.take<int>(pattern_heads * pattern_rows);
    strips = arena.take<Strip>(pattern_heads * pattern_rows * strips_per_row);
  }

  for (size_t n = 0; n < geometry.dense_masks.size(); ++n)
    dense[n] = take_bits(geometry, geometry.dense_masks[n], arena);
  if (!geometry.dense_masks.empty()) masks_add = arena.take<int>(1);

  for (const SpanSource& source : geometry.span_sources) span_count += source.count;
  if (span_count > kShortList) {
    bin_count = query_tiles;
    list_capacity = guess_list_capacity(span_count, bin_count);
    bin_ends = arena.take<uint64_t>(bin_count + 1);
  }
  spans = arena.take<Span>(span_count);
  span_ids = arena.take<uint32_t>(span_count + 2 * int64_t{list_capacity});
  bytes = arena.used();
}

}  // namespace spanattn::plan

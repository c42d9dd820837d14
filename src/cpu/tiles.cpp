#include "cpu/tiles.hpp"

#include <algorithm>
#include <functional>

#include "plan/bit_tree.hpp"

namespace spanattn::cpu {
namespace {

using plan::Interval;
using Bits = TileReader::Bits;

// Draws a pattern's leaves on one tile.
class Painter {
 public:
  Painter(const plan::WorkItem& item, Interval columns) : item_(item), rows_(item.region.queries), columns_(columns) {}

  void paint(const plan::Region& region, Bits& bits) const {
    const Interval own = region.queries & rows_;
    for (int row = own.begin; row < own.end; ++row) {
      bits.rows[row - rows_.begin] |= bits_of(region.full_keys({row, row + 1}));
    }
  }

  [[nodiscard]] Bits of(const plan::Region& region) const {
    Bits bits{};
    paint(region, bits);
    return bits;
  }

  [[nodiscard]] Bits of(const plan::Plan& plan, plan::SpanList list, int leaf) const {
    Bits bits{};
    for (int n = 0; n < list.count; ++n) {
      const plan::Span& span = plan.spans[plan.span_ids[list.first + n]];
      if (span.leaf == leaf && span.region.keys.overlaps(columns_)) paint(span.region, bits);
    }
    return bits;
  }

  [[nodiscard]] Bits of(const plan::BlockMap& map) const {
    Bits bits{};
    const plan::KeyTiles block_rows{{-map.first_query, rows_.end}, map.block.queries};
    const plan::KeyTiles block_columns{{-map.first_key, columns_.end}, map.block.keys};
    const Interval rows = block_rows.touching(rows_);
    const Interval columns = block_columns.touching(columns_);
    for (int i = rows.begin; i < rows.end; ++i) {
      const uint8_t* keeps = map.row(item_.sequence.batch, item_.head, i);
      ColumnBits kept = 0;
      for (int j = columns.begin; j < columns.end; ++j) {
        if (keeps[j * map.key_stride] != 0) kept |= bits_of(block_columns.keys_of(j));
      }
      const Interval own = block_rows.keys_of(i) & rows_;
      std::fill_n(bits.rows.begin() + (own.begin - rows_.begin), own.size(), kept);
    }
    return bits;
  }

  [[nodiscard]] Bits of(const plan::DenseBits& dense) const {
    Bits bits{};
    const int64_t plane = dense.plane(item_.sequence.batch, item_.head);
    for (int column = 0; column < columns_.size(); column += plan::kSquareSide) {
      for (int row = 0; row < rows_.size(); ++row) {
        bits.rows[row] |= ColumnBits{dense.cells_from(plane, rows_.begin + row, columns_.begin + column)} << column;
      }
    }
    return bits;
  }

  [[nodiscard]] Bits of_documents(const plan::Plan& plan, const plan::Leaf& leaf) const {
    Bits bits{};
    for (int row = 0; row < rows_.size(); ++row)
      bits.rows[row] = bits_of(plan.document_of(leaf, item_.sequence.batch, rows_.begin + row));
    return bits;
  }

  [[nodiscard]] Bits of_bits(const plan::Leaf& leaf) const {
    Bits bits{};
    const plan::BitTree tree(leaf, item_.sequence.batch, item_.head);
    for (int row = 0; row < rows_.size(); ++row) {
      tree.read_row(rows_.begin + row, columns_, 0,
                    [&](int column, uint32_t cells) { bits.rows[row] |= ColumnBits{cells} << column; });
    }
    return bits;
  }

 private:
  [[nodiscard]] ColumnBits bits_of(Interval columns) const {
    const Interval own = columns & columns_;
    return own.empty() ? 0 : ~ColumnBits{0} >> (kTileColumns - own.size()) << (own.begin - columns_.begin);
  }

  const plan::WorkItem& item_;
  Interval rows_;
  Interval columns_;
};

template <class Operation>
Bits combine(const Bits& first, const Bits& second, Operation operation) {
  Bits result;
  std::ranges::transform(first.rows, second.rows, result.rows.begin(), operation);
  return result;
}

}  // namespace

Bits Bits::operator&(const Bits& other) const { return combine(*this, other, std::bit_and{}); }
Bits Bits::operator|(const Bits& other) const { return combine(*this, other, std::bit_or{}); }

std::vector<plan::Segment> segments_of(const plan::Plan& plan) {
  std::vector<plan::Segment> segments;
  for (int row = 0; row < plan::count_rows(plan); row += count_rows(segments.back())) {
    segments.push_back(plan::segment_of(plan, row));
  }
  return segments;
}

plan::WorkItem item_at(const Problem& problem, const plan::Plan& plan, const plan::Segment& segment, int row,
                       int head) {
  const plan::Sequence& sequence = segment.sequence;
  plan::WorkItem item{.sequence = sequence, .head = head, .region = problem.geometry.band.within(sequence)};
  item.region.queries = sequence.queries.slice(row * kTileRows, kTileRows);
  item.tiles = plan::KeyTiles{sequence.keys, kTileColumns}.touching(item.region.touched_keys(item.region.queries));
  if (plan.pattern_heads > 0) {
    const int64_t index = plan.row_index(segment, head) + row;
    item.strip_count = plan.rows[index].strip_count;
    item.strips = plan.strips + plan.rows[index].first_strip;
  }
  return item;
}

void TileReader::start(const plan::WorkItem& item, Interval tiles, Order order) {
  item_ = item;
  visits_.clear();
  plan::for_each_tile_in(item, tiles, item.region.queries, kTileColumns,
                         [&](const plan::TileVisit& visit) { visits_.push_back(visit); });
  if (order == Order::kRising) std::ranges::reverse(visits_);
}

const Pages::Place* TileReader::find(Interval columns, Places& places) const {
  const plan::Sequence& sequence = item_.sequence;
  const uint32_t first =
      static_cast<uint32_t>(pages_.first_slot(sequence.index)) + (columns.begin - sequence.whole_keys.begin);
  const int hidden = keys_before_band(item_.region, columns.begin);  // these repeat the first that is not
  for (int n = 0; n < columns.size(); ++n) places[n] = pages_.place(sequence.index, first + greater(n, hidden));
  return places.data();
}

std::optional<Tile> TileReader::next() {
  if (visits_.empty()) return std::nullopt;
  const auto columns_of = [&](const plan::TileVisit& visit) {
    return Interval{visit.first_key, item_.region.keys.end}.slice(0, kTileColumns);
  };
  const plan::TileVisit visit = visits_.back();
  visits_.pop_back();
  Tile tile{columns_of(visit), visits_.empty() ? Interval{} : columns_of(visits_.back())};
  if (pages_) {
    tile.places = find(tile.columns, places_);
    tile.next_places = find(tile.next_columns, next_places_);
  }
  const bool has_pattern = (visit.tests & plan::TileVisit::kTestPattern) != 0;
  if (!has_pattern && item_.region.full_keys(item_.region.queries).contains(tile.columns)) return tile;

  const Painter painter(item_, tile.columns);
  std::fill_n(visible_.rows.begin(), item_.region.queries.size(), 0);
  painter.paint(item_.region, visible_);
  tile.visible = visible_.rows.data();
  if (!has_pattern) return tile;

  visible_ = visible_ & pattern_.evaluate([&](const plan::Leaf& leaf, int index) {
    if (leaf.kind == plan::Leaf::Kind::kBlocks) return painter.of(leaf.blocks);
    if (leaf.kind == plan::Leaf::Kind::kDense) return painter.of(plan_.dense[leaf.ordinal]);
    if (leaf.kind == plan::Leaf::Kind::kDocuments) return painter.of_documents(plan_, leaf);
    if (leaf.kind == plan::Leaf::Kind::kBits) return painter.of_bits(leaf);
    if (leaf.kind == plan::Leaf::Kind::kSpans) return painter.of(plan_, visit.spans, index);
    return painter.of(leaf.band.within(item_.sequence));
  });
  tile.adds_masks = plan_.masks_add != nullptr && *plan_.masks_add != 0;
  return tile;
}

}  // namespace spanattn::cpu

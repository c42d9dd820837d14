// Which cells of a partial tile are visible, as the bits of one thread's share of a tensor-core fragment.
#pragma once

#include "plan/bit_tree.hpp"
#include "plan/work.hpp"

namespace spanattn::plan {

// A warp holds 16 rows of a tile. Lane l has rows l / 4 and l / 4 + 8, and in each the columns 8g + 2 (l % 4) + e for
// e in {0, 1}; that cell is bit 2g + e of the row's word.
struct CellBits {
  uint32_t rows[2] = {0, 0};

  SPANATTN_HD static CellBits all() { return {{~0U, ~0U}}; }
  // A lane's cells in those of the warp's rows that lie in `rows`.
  SPANATTN_HD static CellBits of_rows(Interval rows, int lane) {
    const auto bits_of = [&](int row) { return rows.begin <= row && row < rows.end ? ~0U : 0U; };
    return {{bits_of(lane >> 2), bits_of((lane >> 2) + 8)}};
  }
  SPANATTN_HD CellBits operator&(CellBits other) const { return {{rows[0] & other.rows[0], rows[1] & other.rows[1]}}; }
  SPANATTN_HD CellBits operator|(CellBits other) const { return {{rows[0] | other.rows[0], rows[1] | other.rows[1]}}; }
};

inline constexpr int kFragmentRows = 16;
inline constexpr int kMaxFragmentColumns = 128;

// A lane's bits in those of `columns` that lie in the tile.
SPANATTN_HD uint32_t column_bits(Interval columns, const TileVisit& tile, int lane) {
  const auto left_of = [&](int column) {
    const int count = greater(tile.columns.begin, lesser(column, tile.columns.end));
    return low_bits(2 * (count >> 3) + greater(0, lesser((count & 7) - 2 * (lane % 4), 2)));
  };
  return left_of(columns.end) & ~left_of(columns.begin);
}

// A lane's eight of the bits of 32 columns. It has two in each byte, which the product gathers in its top byte.
SPANATTN_HD uint32_t lane_cells(uint32_t columns, int lane) {
  return (columns >> 2 * (lane % 4) & 0x03030303U) * 0x01041040U >> 24;
}

// `first_row` is the warp's, counted from the rows that the visit was made for.
SPANATTN_HD CellBits band_cells(const TileVisit& tile, int first_row, int lane) {
  const auto bits_of = [&](int row) { return column_bits({row + tile.lower, row + tile.upper + 1}, tile, lane); };
  return {{bits_of(first_row + lane / 4), bits_of(first_row + lane / 4 + 8)}};
}

class PatternCells {
 public:
  // `query_at(n)` is that of the warp's n-th row. It must not fall, and must be one of the item's.
  template <class QueryAt>
  SPANATTN_HD PatternCells(const WorkItem& item, const TileVisit& tile, const QueryAt& query_at, int lane)
      : item_(item),
        tile_(tile),
        keys_{tile.first_key, tile.first_key + tile.columns.size()},
        warp_rows_{query_at(0), query_at(kFragmentRows - 1) + 1},
        rows_{query_at(lane / 4), query_at(lane / 4 + 8)},
        lane_(lane) {}

  // `first_row` is the warp's, counted from the item's. Rows outside it repeat its nearest, which keeps indices valid.
  SPANATTN_HD PatternCells(const WorkItem& item, const TileVisit& tile, int first_row, int lane)
      : PatternCells(item, tile, Consecutive{item.region.queries, first_row}, lane) {}

  // `kIsFrugal` is for a warp with few registers.
  template <bool kIsFrugal = false, class Team>
  SPANATTN_HD CellBits visible(const Plan& plan, const Pattern& pattern, Team& warp) const {
    return pattern.evaluate([&](const Leaf& leaf, int index) {
      if (leaf.kind == Leaf::Kind::kBlocks) return of<kIsFrugal>(leaf.blocks);
      if (leaf.kind == Leaf::Kind::kDense) return of<kIsFrugal>(plan.dense[leaf.ordinal]);
      if (leaf.kind == Leaf::Kind::kDocuments) return of_documents(plan, leaf);
      if (leaf.kind == Leaf::Kind::kBits) return of<kIsFrugal>(BitTree(leaf, item_.sequence.batch, item_.head));
      if (leaf.kind == Leaf::Kind::kSpans) return of(plan, tile_.spans, index, warp);
      return of(leaf.band.within(item_.sequence));
    });
  }

 private:
  struct Consecutive {
    Interval queries;
    int first_row;

    SPANATTN_HD int operator()(int row) const {
      return queries.begin + greater(0, lesser(first_row + row, queries.size() - 1));
    }
  };

  [[nodiscard]] SPANATTN_HD uint32_t of(Interval keys) const {
    const auto column_of = [&](int key) { return lesser(key, keys_.end) - keys_.begin + tile_.columns.begin; };
    return column_bits({column_of(keys.begin), column_of(keys.end)}, tile_, lane_);
  }

  [[nodiscard]] SPANATTN_HD CellBits of(const Region& region) const {
    return {{of(region.full_keys({rows_[0], rows_[0] + 1})), of(region.full_keys({rows_[1], rows_[1] + 1}))}};
  }

  [[nodiscard]] SPANATTN_HD CellBits of_documents(const Plan& plan, const Leaf& leaf) const {
    const int row = item_.sequence.batch;
    return {{of(plan.document_of(leaf, row, rows_[0])), of(plan.document_of(leaf, row, rows_[1]))}};
  }

  // `step(n)` returns the next n.
  template <bool kIsFrugal, class Step>
  SPANATTN_HD static void repeat(int first, int end, const Step& step) {
    if constexpr (kIsFrugal) {  // NOLINT(bugprone-branch-clone): the pragma differs
      SPANATTN_NO_UNROLL
      while (first < end) first = step(first);
    } else {
      while (first < end) first = step(first);
    }
  }

  template <bool kIsFrugal>
  [[nodiscard]] SPANATTN_HD CellBits of(const BlockMap& map) const {
    const uint8_t* first = map.row(item_.sequence.batch, item_.head, map.row_of(rows_[0]));
    const uint8_t* second = map.row(item_.sequence.batch, item_.head, map.row_of(rows_[1]));
    CellBits bits;
    int block = map.column_of(keys_.begin);
    repeat<kIsFrugal>(block * map.block.keys - map.first_key, keys_.end, [&](int key) {
      const int next = key + lesser(map.block.keys, keys_.end - key);
      const uint32_t columns = of(Interval{key, next});
      if (first[block * map.key_stride] != 0) bits.rows[0] |= columns;
      if (second[block * map.key_stride] != 0) bits.rows[1] |= columns;
      ++block;
      return next;
    });
    return bits;
  }

  template <bool kIsFrugal>
  [[nodiscard]] SPANATTN_HD CellBits of(const DenseBits& dense) const {
    const auto own_cells = [&](uint32_t cells) { return lane_cells(cells, lane_); };
    const int64_t plane = dense.plane(item_.sequence.batch, item_.head);
    CellBits bits;
    repeat<kIsFrugal>(0, tile_.columns.end, [&](int column) {
      const int key = keys_.begin - tile_.columns.begin + column;
      bits.rows[0] |= own_cells(dense.cells_from(plane, rows_[0], key)) << column / 4;
      bits.rows[1] |= own_cells(dense.cells_from(plane, rows_[1], key)) << column / 4;
      return column + kSquareSide;
    });
    return bits;
  }

  template <bool kIsFrugal>
  [[nodiscard]] SPANATTN_HD CellBits of(const BitTree& tree) const {
    CellBits bits;
    repeat<true>(0, 2, [&](int n) {
      bits = {{bits.rows[1], 0}};
      tree.read_row<kIsFrugal>(
          n == 0 ? rows_[0] : rows_[1], keys_, tile_.columns.begin,
          [&](int column, uint32_t cells) { bits.rows[1] |= lane_cells(cells, lane_) << column / 4; });
      return n + 1;
    });
    return bits;
  }

  // Each lane tests one span against the whole fragment; then all lanes draw the few that touch it.
  template <class Team>
  SPANATTN_HD CellBits of(const Plan& plan, SpanList list, int leaf, Team& warp) const {
    CellBits bits;
    const uint32_t count = list.count;
    for (uint32_t first = 0; first < count; first += warp.size()) {
      const uint32_t id = plan.span_ids[list.first + lesser<uint32_t>(first + warp.member(), count - 1)];
      const Span& span = plan.spans[id];
      const bool touches = first + warp.member() < count && span.leaf == leaf &&
                           span.region.queries.overlaps(warp_rows_) && span.region.keys.overlaps(keys_);
      for (uint32_t votes = warp.ballot(touches); votes != 0; votes &= votes - 1) {
        bits = bits | of(plan.spans[warp.broadcast(id, lowest_bit(votes))].region);
      }
    }
    return bits;
  }

  const WorkItem& item_;
  const TileVisit& tile_;
  Interval keys_;
  Interval warp_rows_;
  int rows_[2] = {0, 0};
  int lane_;
};

}  // namespace spanattn::plan

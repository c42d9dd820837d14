// Which cells of a partial tile are visible, as the bits of one thread's share of a tensor-core fragment.
#pragma once

#include "plan/work.hpp"

namespace spanattn::plan {

// A warp holds 16 rows of a tile. Lane l has rows l / 4 and l / 4 + 8, and in each the columns 8g + 2 (l % 4) + e for
// e in {0, 1}; that cell is bit 2g + e of the row's word.
struct CellBits {
  uint32_t rows[2] = {0, 0};

  SPANATTN_HD CellBits operator&(CellBits other) const { return {{rows[0] & other.rows[0], rows[1] & other.rows[1]}}; }
  SPANATTN_HD CellBits operator|(CellBits other) const { return {{rows[0] | other.rows[0], rows[1] | other.rows[1]}}; }
};

class FragmentCells {
 public:
  static constexpr int kRows = 16;
  static constexpr int kMaxColumns = 128;

  // The warp's rows start `first_row` into the item. Rows past its end repeat the last, which keeps every index valid.
  SPANATTN_HD FragmentCells(const WorkItem& item, int first_row, int lane, int first_key, int tile_keys)
      : item_(item), keys_(Interval{first_key, item.region.keys.end}.slice(0, tile_keys)), column_(2 * (lane % 4)) {
    const Interval queries = item.region.queries;
    const auto row_at = [&](int offset) { return queries.begin + lesser(first_row + offset, queries.size() - 1); };
    warp_rows_ = {row_at(0), row_at(kRows - 1) + 1};
    rows_[0] = row_at(lane / 4);
    rows_[1] = row_at(lane / 4 + 8);
  }

  template <class Team>
  SPANATTN_HD CellBits visible(const Plan& plan, const Pattern& pattern, const TileVisit& tile, Team& warp) const {
    const CellBits in_band = of(item_.region);
    if ((tile.tests & TileVisit::kTestPattern) == 0) return in_band;
    return in_band & pattern.evaluate([&](const Leaf& leaf, int index) {
             if (leaf.kind == Leaf::Kind::kBlocks) return of(leaf.blocks);
             if (leaf.kind == Leaf::Kind::kSpans) return of(plan, tile.spans, index, warp);
             return of(leaf.band.within(item_.sequence));
           });
  }

 private:
  // This thread's bits that lie left of a key.
  [[nodiscard]] SPANATTN_HD uint32_t left_of(int key) const {
    const int columns = greater(0, lesser(key, keys_.end) - keys_.begin);
    return low_bits(2 * (columns >> 3) + greater(0, lesser((columns & 7) - column_, 2)));
  }

  [[nodiscard]] SPANATTN_HD uint32_t of(Interval keys) const { return left_of(keys.end) & ~left_of(keys.begin); }

  [[nodiscard]] SPANATTN_HD CellBits of(const Region& region) const {
    return {{of(region.full_keys({rows_[0], rows_[0] + 1})), of(region.full_keys({rows_[1], rows_[1] + 1}))}};
  }

  [[nodiscard]] SPANATTN_HD CellBits of(const BlockMap& map) const {
    const uint8_t* first = map.row(item_.sequence.batch, item_.head, rows_[0] / map.block.queries);
    const uint8_t* second = map.row(item_.sequence.batch, item_.head, rows_[1] / map.block.queries);
    CellBits bits;
    int block = keys_.begin / map.block.keys;
    for (int key = block * map.block.keys; key < keys_.end; ++block) {
      const int next = key + lesser(map.block.keys, keys_.end - key);
      const uint32_t columns = of(Interval{key, next});
      if (first[block * map.key_stride] != 0) bits.rows[0] |= columns;
      if (second[block * map.key_stride] != 0) bits.rows[1] |= columns;
      key = next;
    }
    return bits;
  }

  // Each lane tests one span against the whole fragment; then all lanes draw the few that touch it.
  template <class Team>
  SPANATTN_HD CellBits of(const Plan& plan, SpanList list, int leaf, Team& warp) const {
    CellBits bits;
    for (uint32_t first = 0; first < static_cast<uint32_t>(list.count); first += warp.size()) {
      const uint32_t id = plan.span_ids[list.first + lesser<uint32_t>(first + warp.rank(), list.count - 1)];
      const Span& span = plan.spans[id];
      const bool touches = first + warp.rank() < static_cast<uint32_t>(list.count) && span.leaf == leaf &&
                           span.region.queries.overlaps(warp_rows_) && span.region.keys.overlaps(keys_);
      for (uint32_t votes = warp.ballot(touches); votes != 0; votes &= votes - 1) {
        bits = bits | of(plan.spans[warp.broadcast(id, lowest_bit(votes))].region);
      }
    }
    return bits;
  }

  const WorkItem& item_;
  Interval keys_;
  Interval warp_rows_;
  int rows_[2] = {0, 0};
  int column_;
};

}  // namespace spanattn::plan

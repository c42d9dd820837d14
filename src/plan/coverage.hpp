// What a pattern's leaves show some queries of one word of key tiles, and for how many more words that holds.
#pragma once

#include "plan/bit_tree.hpp"
#include "plan/near_spans.hpp"
#include "plan/words.hpp"

namespace spanattn::plan {

SPANATTN_HD Interval keys_of_words(const KeyTiles& grid, Interval words) {
  return grid.keys_of({words.begin * kTilesPerWord, clamp_to(int64_t{words.end} * kTilesPerWord, 0, grid.count())});
}

// Errs on the safe side: a touched tile may turn out hidden, and one that is not full may turn out open.
struct Coverage {
  uint32_t touched = 0;
  uint32_t full = 0;
  int until = kMaxTokens;  // the words before this one are alike, so a row takes a step for each change

  SPANATTN_HD static Coverage of(Interval touched, Interval full, int word) {
    const auto edge = [&](int tile) {
      return tile <= word * kTilesPerWord ? kMaxTokens : greater(word + 1, tile / kTilesPerWord);
    };
    const auto change = [&](Interval tiles) {
      return tiles.empty() ? kMaxTokens : lesser(edge(tiles.begin), edge(tiles.end));
    };
    return {bits_in_word(touched, word), bits_in_word(full, word), lesser(change(touched), change(full))};
  }

  [[nodiscard]] SPANATTN_HD bool is_open() const { return full == ~0U; }

  SPANATTN_HD Coverage operator&(Coverage other) const {
    return {touched & other.touched, full & other.full, joint_until(touched == 0, other, other.touched == 0)};
  }
  SPANATTN_HD Coverage operator|(Coverage other) const {
    return {touched | other.touched, full | other.full, joint_until(is_open(), other, other.is_open())};
  }

 private:
  // While one operand decides the result, the other's changes do not count.
  [[nodiscard]] SPANATTN_HD int joint_until(bool decides, Coverage other, bool other_decides) const {
    if (!decides && !other_decides) return lesser(until, other.until);
    return greater(decides ? until : 0, other_decides ? other.until : 0);
  }
};

template <class Team>
class LeafCoverage {
 public:
  // In a word that reaches outside `tiles`, the bits there mean nothing.
  SPANATTN_HD LeafCoverage(const Plan& plan, const Sequence& sequence, Interval rows, Interval tiles,
                           const NearSpans& near, int head, Team& team)
      : plan_(plan),
        sequence_(sequence),
        near_(near),
        team_(team),
        rows_(rows),
        tiles_(tiles),
        grid_{sequence.keys, plan.tile.keys},
        head_(head) {}

  [[nodiscard]] SPANATTN_HD Coverage of(const Leaf& leaf, int index, int word) const {
    if (leaf.kind == Leaf::Kind::kOpaque) return {~0U, 0};
    if (leaf.kind == Leaf::Kind::kBand) return of(leaf.band.within(sequence_), word);
    if (leaf.kind == Leaf::Kind::kSpans) return of_spans(index, word);
    if (leaf.kind == Leaf::Kind::kDocuments) return of_documents(leaf, word);
    if (leaf.kind == Leaf::Kind::kBits) return of_map(leaf, word);
    return leaf.kind == Leaf::Kind::kDense ? of_map(plan_.dense[leaf.ordinal], word) : of_blocks(leaf.blocks, word);
  }

 private:
  // The last map that was read, and its byte for the sequence's first tile if its blocks are the tiles.
  struct TileBlocks {
    const BlockMap* map = nullptr;
    const uint8_t* first = nullptr;
  };

  [[nodiscard]] SPANATTN_HD Interval tiles_in(int word) const {
    return tiles_ & Interval{0, tiles_.end}.slice(word * kTilesPerWord, kTilesPerWord);
  }

  // Of a change at `key`, which lies past the word's first.
  [[nodiscard]] SPANATTN_HD int until(int key, int word) const {
    return greater(word + 1, (key - grid_.keys.begin) / plan_.word_keys());
  }

  [[nodiscard]] SPANATTN_HD Coverage of(const Region& region, int word) const {
    return Coverage::of(grid_.touching(region.touched_keys(rows_)), grid_.inside(region.full_keys(rows_)), word);
  }

  [[nodiscard]] SPANATTN_HD Coverage of_documents(const Leaf& leaf, int word) const {
    const Interval first = plan_.document_of(leaf, sequence_.batch, rows_.begin);
    const Interval last = plan_.document_of(leaf, sequence_.batch, rows_.end - 1);
    return Coverage::of(grid_.touching(first | last), grid_.inside(first & last), word);
  }

  [[nodiscard]] SPANATTN_HD Coverage of_spans(int leaf, int word) const {
    const Interval keys = keys_of_words(grid_, {word, word + 1});
    int next_key = near_.first_key_not_listed(keys);
    Coverage mine;
    near_.for_each_list(keys, [&](SpanList list, Interval /*rows*/) {
      for (int64_t n = team_.member(); n < list.count; n += team_.size()) {
        const Span span = plan_.spans[plan_.span_ids[list.first + n]];
        if (span.leaf != leaf || span.region.keys.end <= keys.begin || !span.region.queries.overlaps(rows_)) continue;
        if (span.region.keys.begin < keys.end) {
          mine = mine | of(span.region, word);
        } else {
          next_key = lesser(next_key, span.region.keys.begin);
        }
      }
    });
    if (const int open_until = team_.max_all(mine.is_open() ? mine.until : 0); open_until > 0) {
      return {~0U, ~0U, open_until};
    }
    return {team_.or_all(mine.touched), team_.or_all(mine.full),
            team_.min_all(lesser(mine.until, until(next_key, word)))};
  }

  // Most maps have one block for each tile, and then a word takes no division.
  [[nodiscard]] SPANATTN_HD Coverage of_blocks(const BlockMap& map, int word) const {
    if (tile_blocks_.map != &map) tile_blocks_ = find_tile_blocks(map);
    if (tile_blocks_.first == nullptr) return of_map(map, word);
    const Interval tiles = tiles_in(word);
    uint32_t kept = 0;
    for (int tile = tiles.begin + team_.member(); tile < tiles.end; tile += team_.size())
      kept |= (tile_blocks_.first[tile * map.key_stride] != 0 ? 1U : 0U) << tile % kTilesPerWord;
    kept = team_.or_all(kept);
    return {kept, kept, word + 1};
  }

  [[nodiscard]] SPANATTN_HD TileBlocks find_tile_blocks(const BlockMap& map) const {
    const int row = map.row_of(rows_.begin);
    const int column = map.column_of(grid_.keys.begin);
    const bool are_tiles = map.block.keys == grid_.width && map.key_stride != 0 && row == map.row_of(rows_.end - 1) &&
                           column * map.block.keys == map.first_key + grid_.keys.begin;
    return {&map, are_tiles ? map.row(sequence_.batch, head_, row) + column * map.key_stride : nullptr};
  }

  // A thread a tile.
  template <class Map>
  [[nodiscard]] SPANATTN_HD Coverage of_map(const Map& map, int word) const {
    const Interval tiles = tiles_in(word);
    Coverage mine;
    for (int n = team_.member(); n < tiles.size(); n += team_.size()) {
      const Coverage tile = of(map, grid_.keys_of(tiles.begin + n), 1U << (tiles.begin + n) % kTilesPerWord);
      mine.touched |= tile.touched;
      mine.full |= tile.full;
    }
    const int next_key = end_of_column(map, grid_.keys_of(tiles.begin).begin);
    return {team_.or_all(mine.touched), team_.or_all(mine.full),
            tiles.size() < kTilesPerWord ? word + 1 : until(next_key, word)};
  }

  [[nodiscard]] SPANATTN_HD static int end_of_column(const BlockMap& map, int key) {
    if (map.key_stride == 0) return kMaxTokens;
    return clamp_to((map.column_of(key) + int64_t{1}) * map.block.keys - map.first_key, 0, kMaxTokens);
  }

  [[nodiscard]] SPANATTN_HD static int end_of_column(const DenseBits& bits, int key) {
    return bits.keys == 1 ? kMaxTokens : key + 1;
  }

  [[nodiscard]] SPANATTN_HD static int end_of_column(const Leaf& /*bits*/, int key) { return key + 1; }

  [[nodiscard]] SPANATTN_HD Coverage of(const Leaf& bits, Interval keys, uint32_t bit) const {
    constexpr uint32_t kSide = BitTree::kSide;
    const BitTree tree(bits, sequence_.batch, head_);
    const uint32_t first_query = bits.blocks.first_query;
    const uint32_t first_key = bits.blocks.first_key;
    Coverage cover{0, bit};
    for (uint32_t i = (first_query + rows_.begin) / kSide * kSide; i < first_query + rows_.end; i += kSide) {
      for (uint32_t j = (first_key + keys.begin) / kSide * kSide; j < first_key + keys.end; j += kSide) {
        const int32_t square = tree.square_at(i, j);
        if (square == BitTree::kFull || tree.is_record(square)) cover.touched = bit;
        if (square != BitTree::kFull) cover.full = 0;
      }
    }
    return cover;
  }

  [[nodiscard]] SPANATTN_HD Coverage of(const BlockMap& map, Interval keys, uint32_t bit) const {
    const int last_row = map.row_of(map.query_stride == 0 ? rows_.begin : rows_.end - 1);
    const int last_column = map.column_of(map.key_stride == 0 ? keys.begin : keys.end - 1);
    Coverage cover{0, bit};
    for (int i = map.row_of(rows_.begin); i <= last_row; ++i) {
      const uint8_t* row = map.row(sequence_.batch, head_, i);
      for (int j = map.column_of(keys.begin); j <= last_column; ++j) {
        if (row[j * map.key_stride] != 0) {
          cover.touched = bit;
        } else {
          cover.full = 0;
        }
      }
    }
    return cover;
  }

  [[nodiscard]] SPANATTN_HD Coverage of(const DenseBits& bits, Interval keys, uint32_t bit) const {
    const int64_t plane = bits.plane(sequence_.batch, head_);
    const int last_row = (bits.queries == 1 ? rows_.begin : rows_.end - 1) / kSquareSide;
    uint32_t state = 0;
    for (int i = rows_.begin / kSquareSide; i <= last_row; ++i) {
      for (int j = keys.begin / kSquareSide; j <= (keys.end - 1) / kSquareSide; ++j) state |= bits.square(plane, i, j);
    }
    return {(state & DenseBits::kShowsCells) != 0 ? bit : 0, (state & DenseBits::kIsPartial) != 0 ? 0 : bit};
  }

  const Plan& plan_;
  const Sequence& sequence_;
  const NearSpans& near_;
  Team& team_;
  Interval rows_;
  Interval tiles_;
  KeyTiles grid_;
  int head_;
  mutable TileBlocks tile_blocks_;
};

}  // namespace spanattn::plan

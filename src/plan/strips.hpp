// Pattern -> strips: one team classifies one row's key tiles as hidden, full or partial, a word at a time.
#pragma once

#include "plan/segments.hpp"
#include "plan/span_bins.hpp"

namespace spanattn::plan {

// The bits that `tiles` has in a word.
SPANATTN_HD uint32_t bits_in_word(Interval tiles, int word) {
  const int first = word * kTilesPerWord;
  const auto below = [&](int tile) { return low_bits(greater(0, lesser(tile - first, kTilesPerWord))); };
  return below(tiles.end) & ~below(tiles.begin);
}

SPANATTN_HD Interval words_of(Interval tiles) {
  return tiles.empty() ? Interval{} : Interval{tiles.begin / kTilesPerWord, ceil_div(tiles.end, kTilesPerWord)};
}

// Errs on the safe side: a touched tile may turn out hidden, and one that is not full may turn out open.
struct Coverage {
  uint32_t touched = 0;
  uint32_t full = 0;

  SPANATTN_HD Coverage operator&(Coverage other) const { return {touched & other.touched, full & other.full}; }
  SPANATTN_HD Coverage operator|(Coverage other) const { return {touched | other.touched, full | other.full}; }
};

template <class Team>
class RowPlanner {
 public:
  SPANATTN_HD RowPlanner(const Plan& plan, const Sequence& sequence, int query_tile, int head, Team& team)
      : plan_(plan),
        team_(team),
        sequence_(sequence),
        rows_(sequence.queries.slice(query_tile * plan.tile.queries, plan.tile.queries)),
        grid_{sequence.keys, plan.tile.keys},
        near_(spans_near(plan, rows_)),
        head_(head) {}

  SPANATTN_HD Row write_strips(const Band& band, const Pattern& pattern, Strip* strips) const {
    const Interval in_band = grid_.touching(band.within(sequence_).touched_keys(rows_));
    const Interval tiles =
        in_band & grid_.touching(pattern.evaluate([&](const Leaf& leaf, int index) { return reach(leaf, index); }));
    const Interval words = words_of(tiles);
    Row row;
    Strip last;
    for (int word = words.begin; word < words.end; ++word) {
      const Coverage cover = pattern.evaluate([&](const Leaf& leaf, int index) { return coverage(leaf, index, word); });
      const uint32_t visit = cover.touched & bits_in_word(tiles, word);
      if (visit == 0) continue;
      const uint32_t partial = visit & ~cover.full;
      // Strips merge by what they say and never by where their lists fell, so that a plan's tiles are the same every
      // time.
      const bool lists_own_spans = partial != 0 && near_.count > Plan::kShortList;
      if (last.words.end == word && last.visit == visit && last.partial == partial && !lists_own_spans) {
        ++last.words.end;
      } else {
        ++row.strip_count;
        if (row.strip_count == plan_.strips_per_row && word + 1 < words.end) {
          // Out of room: the last strip tests every cell from here on.
          if (team_.rank() == 0) strips[row.strip_count - 1] = {{word, words.end}, ~0U, ~0U, near_};
          row.tile_count += (in_band & Interval{word * kTilesPerWord, words.end * kTilesPerWord}).size();
          break;
        }
        last = {{word, word + 1}, visit, partial, lists_own_spans ? list_spans(keys_of_word(word)) : near_};
      }
      if (team_.rank() == 0) strips[row.strip_count - 1] = last;
      row.tile_count += count_bits(visit);
    }
    return row;
  }

 private:
  [[nodiscard]] SPANATTN_HD Interval keys_of_word(int word) const {
    return grid_.keys_of(Interval{0, grid_.count()}.slice(word * kTilesPerWord, kTilesPerWord));
  }

  // This thread's share of the leaf's spans that overlap `keys`.
  template <class Visit>
  SPANATTN_HD void for_my_spans(int leaf, Interval keys, const Visit& visit) const {
    for (int64_t n = team_.rank(); n < near_.count; n += team_.size()) {
      const Span span = plan_.spans[plan_.span_ids[near_.first + n]];
      if (span.leaf == leaf && span.region.keys.overlaps(keys)) visit(span.region);
    }
  }

  // No key outside this is seen.
  [[nodiscard]] SPANATTN_HD Interval reach(const Leaf& leaf, int index) const {
    if (leaf.kind == Leaf::Kind::kBand) return leaf.band.within(sequence_).touched_keys(rows_);
    if (leaf.kind != Leaf::Kind::kSpans) return sequence_.keys;
    Interval keys;
    for_my_spans(index, sequence_.keys, [&](const Region& region) { keys = keys | region.touched_keys(rows_); });
    return {team_.min_all(keys.empty() ? kMaxTokens : keys.begin), team_.max_all(keys.empty() ? 0 : keys.end)};
  }

  [[nodiscard]] SPANATTN_HD Coverage coverage(const Region& region, int word) const {
    return {bits_in_word(grid_.touching(region.touched_keys(rows_)), word),
            bits_in_word(grid_.inside(region.full_keys(rows_)), word)};
  }

  [[nodiscard]] SPANATTN_HD Coverage coverage(const Leaf& leaf, int index, int word) const {
    if (leaf.kind == Leaf::Kind::kOpaque) return {~0U, 0};
    if (leaf.kind == Leaf::Kind::kBand) return coverage(leaf.band.within(sequence_), word);
    Coverage mine;
    if (leaf.kind == Leaf::Kind::kSpans) {
      for_my_spans(index, keys_of_word(word), [&](const Region& region) { mine = mine | coverage(region, word); });
    } else {
      const int tiles = lesser(kTilesPerWord, grid_.count() - word * kTilesPerWord);
      for (int bit = team_.rank(); bit < tiles; bit += team_.size()) {
        const Interval keys = grid_.keys_of(word * kTilesPerWord + bit);
        mine = mine | (leaf.kind == Leaf::Kind::kDense ? coverage(plan_.dense[leaf.dense], keys, 1U << bit)
                                                       : coverage(leaf.blocks, keys, 1U << bit));
      }
    }
    return {team_.or_all(mine.touched), team_.or_all(mine.full)};
  }

  [[nodiscard]] SPANATTN_HD Coverage coverage(const BlockMap& map, Interval keys, uint32_t bit) const {
    Coverage cover{0, bit};
    for (int i = map.row_of(rows_.begin); i <= map.row_of(rows_.end - 1); ++i) {
      const uint8_t* row = map.row(sequence_.batch, head_, i);
      for (int j = map.column_of(keys.begin); j <= map.column_of(keys.end - 1); ++j) {
        if (row[j * map.key_stride] != 0) {
          cover.touched = bit;
        } else {
          cover.full = 0;
        }
      }
    }
    return cover;
  }

  [[nodiscard]] SPANATTN_HD Coverage coverage(const DenseBits& bits, Interval keys, uint32_t bit) const {
    const int64_t plane = bits.plane(sequence_.batch, head_);
    uint32_t state = 0;
    for (int i = rows_.begin / kSquareSide; i <= (rows_.end - 1) / kSquareSide; ++i) {
      for (int j = keys.begin / kSquareSide; j <= (keys.end - 1) / kSquareSide; ++j) state |= bits.square(plane, i, j);
    }
    return {(state & DenseBits::kShowsCells) != 0 ? bit : 0, (state & DenseBits::kIsPartial) != 0 ? 0 : bit};
  }

  // Narrows the row's spans to those that touch `keys`, so that the kernel tests few.
  [[nodiscard]] SPANATTN_HD SpanList list_spans(Interval keys) const {
    const auto select = [&](uint32_t* into) {
      int count = 0;
      for (int64_t first = 0; first < near_.count; first += team_.size()) {
        const int64_t n = first + team_.rank();
        const uint32_t id = n < near_.count ? plan_.span_ids[near_.first + n] : 0;
        const bool touches = n < near_.count && plan_.spans[id].region.touched_keys(rows_).overlaps(keys);
        const uint32_t votes = team_.ballot(touches);
        if (touches && into != nullptr) into[count + count_bits(votes & low_bits(team_.rank()))] = id;
        count += count_bits(votes);
      }
      return count;
    };
    const int count = select(nullptr);
    const uint64_t taken =
        team_.broadcast(team_.rank() == 0 ? fetch_add(plan_.bin_ends[plan_.bin_count], count) : 0, 0);
    if (taken + count > plan_.list_capacity) return near_;
    const auto first = static_cast<uint32_t>(plan_.span_count + uint64_t{plan_.list_capacity} + taken);
    select(plan_.span_ids + first);
    return {first, count};
  }

  const Plan& plan_;
  Team& team_;
  Sequence sequence_;
  Interval rows_;
  KeyTiles grid_;
  SpanList near_;
  int head_;
};

// Calls `visit(segment, head, query tile)` if `index`, below pattern_heads * pattern_rows, is a row that exists.
template <class Visit>
SPANATTN_HD void with_pattern_row(const Plan& plan, int64_t index, const Visit& visit) {
  const auto row = static_cast<int>(index % plan.pattern_rows);
  if (row >= count_rows(plan)) return;
  const Segment segment = segment_of(plan, row);
  visit(segment, static_cast<int>(index / plan.pattern_rows), row - segment.first_row);
}

template <class Team>
SPANATTN_HD void plan_row(const Plan& plan, const Band& band, const Pattern& pattern, int64_t index, Team& team) {
  with_pattern_row(plan, index, [&](const Segment& segment, int head, int query_tile) {
    const Row row = RowPlanner<Team>(plan, segment.sequence, query_tile, head, team)
                        .write_strips(band, pattern, plan.strips + index * plan.strips_per_row);
    if (team.rank() == 0) plan.rows[index] = {index * plan.strips_per_row, row.strip_count, row.tile_count};
  });
}

// After every row is planned. Later windows come first, because under causal masks they are the longer.
SPANATTN_HD void order_row(const Plan& plan, int64_t index) {
  with_pattern_row(plan, index, [&](const Segment& segment, int /*head*/, int query_tile) {
    const int64_t first = index - query_tile;
    const int tiles = ceil_div(segment.sequence.queries.size(), plan.tile.queries);
    const Interval window = sort_window(query_tile, tiles);
    const int rank = rank_by_cost(query_tile, window, [&](int other) { return plan.rows[first + other].tile_count; });
    plan.row_order[first + tiles - window.end + rank] = query_tile;
  });
}

}  // namespace spanattn::plan

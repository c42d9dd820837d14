// Pattern -> strips. One team plans each row into its share of the strips. Where a row needs more, it and its
// neighbours are planned again as one tall row, into all their shares, which hold a strip for every word.
#pragma once

#include "plan/coverage.hpp"
#include "plan/segments.hpp"

namespace spanattn::plan {

// A row's count of strips, if they did not fit; and then its count of tiles, until it has found its own.
inline constexpr int kPending = -1;

SPANATTN_HD Interval queries_of(const Plan& plan, const Sequence& sequence, Interval query_tiles) {
  return KeyTiles{sequence.queries, plan.tile.queries}.keys_of(query_tiles);
}

SPANATTN_HD Interval tiles_in_band(const Plan& plan, const Band& band, const Sequence& sequence, Interval rows) {
  return KeyTiles{sequence.keys, plan.tile.keys}.touching(band.within(sequence).touched_keys(rows));
}

template <class Team>
class RowPlanner {
 public:
  SPANATTN_HD RowPlanner(const Plan& plan, const Band& band, const Sequence& sequence, Interval query_tiles, int head,
                         Team& team)
      : plan_(plan),
        team_(team),
        rows_(queries_of(plan, sequence, query_tiles)),
        tiles_(tiles_in_band(plan, band, sequence, rows_)),
        grid_{sequence.keys, plan.tile.keys},
        near_(plan, rows_),
        leaves_(plan, sequence, rows_, tiles_, near_, head, team) {}

  // Strips that are shared have a word each, so that every row can take just those in its band.
  [[nodiscard]] SPANATTN_HD Row write_strips(const Pattern& pattern, int64_t first_strip, int room,
                                             bool are_shared) const {
    Strip* strips = plan_.strips + first_strip;
    const Interval words = words_of(tiles_);
    const SpanList spans = near_.around(grid_.keys);
    Row row{.first_strip = first_strip};
    Strip last;
    bool needs_lists = false;
    for (int word = words.begin, end = 0; word < words.end; word = end) {
      const Coverage cover = Coverage::of(tiles_, tiles_, word) & pattern.evaluate([&](const Leaf& leaf, int index) {
        return leaves_.of(leaf, index, word);
      });
      end = are_shared && cover.touched != 0 ? word + 1 : lesser(cover.until, words.end);
      if (cover.touched == 0) continue;
      const uint32_t partial = cover.touched & ~cover.full;
      // Strips merge by what they say and never by where their lists fell, so that a plan's tiles are the same every
      // time.
      const bool needs_list = partial != 0 && spans.count > Plan::kShortList;
      needs_lists = needs_lists || needs_list;
      if (!are_shared && !needs_list && last.words.end == word && last.visit == cover.touched &&
          last.partial == partial) {
        last.words.end = end;
      } else {
        if (row.strip_count == room) return {.strip_count = kPending};
        ++row.strip_count;
        last = {{word, end}, cover.touched, partial, spans};
      }
      if (team_.member() == 0) strips[row.strip_count - 1] = last;
      row.tile_count += count_bits(cover.touched) * (end - word);
    }
    if (needs_lists) narrow_lists(strips, row.strip_count);
    return row;
  }

 private:
  // Leaves each partial strip only the spans that touch it, so that the kernel tests few.
  SPANATTN_HD void narrow_lists(Strip* strips, int count) const {
    bool has_room = true;
    for (int s = 0; s < count; ++s) {
      // Only the thread that wrote the strips can be sure to see them.
      const Interval own = team_.member() == 0 && strips[s].partial != 0 ? strips[s].words : Interval{};
      const Interval words{team_.broadcast(own.begin, 0), team_.broadcast(own.end, 0)};
      if (words.empty()) continue;
      const Interval keys = keys_of_words(grid_, words);
      SpanList list = near_.around(keys);
      if (has_room && list.count > Plan::kShortList) has_room = near_.copy_touching(keys, list, team_);
      if (team_.member() == 0) strips[s].spans = list;
    }
  }

  const Plan& plan_;
  Team& team_;
  Interval rows_;
  Interval tiles_;
  KeyTiles grid_;
  NearSpans near_;
  LeafCoverage<Team> leaves_;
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
    const Row row = RowPlanner<Team>(plan, band, segment.sequence, {query_tile, query_tile + 1}, head, team)
                        .write_strips(pattern, index * plan.strips_per_row, plan.strips_per_row, false);
    if (team.member() == 0) plan.rows[index] = row;
  });
}

// Rows of one segment that share strips if any of them must.
struct RowGroup {
  Interval query_tiles;
  int64_t first_strip = 0;

  // `index` is the row's, among all of the plan's.
  SPANATTN_HD static RowGroup of(const Plan& plan, const Sequence& sequence, int head, int query_tile, int64_t index) {
    const int words = ceil_div(sequence.keys.size(), plan.word_keys());
    const Interval all{0, ceil_div(sequence.queries.size(), plan.tile.queries)};
    // Packed sequences have keys of their own, and each may round its words up by one.
    const int64_t place = plan.batch.is_packed ? int64_t{sequence.keys.begin} / plan.word_keys() + sequence.index
                                               : int64_t{sequence.batch} * ceil_div(plan.batch.keys, plan.word_keys());
    const auto spare = [&](int end) { return plan.first_spare + (2 * int64_t{head} + end) * plan.spare_count + place; };
    if (plan.strips_per_row == 0) return {all, spare(0)};

    // A power of two, counted along the token axis, so that a group lies in as few bins of spans as it can.
    int size = 1;
    while (int64_t{size} * plan.strips_per_row < words) size *= 2;
    const int first = query_tile - (sequence.queries.begin / plan.tile.queries + query_tile) % size;
    const Interval tiles{greater(first, 0), clamp_to(int64_t{first} + size, 0, all.end)};
    if (tiles.size() < size) return {tiles, spare(tiles.begin == 0 ? 0 : 1)};
    return {tiles, (index - query_tile + first) * plan.strips_per_row};
  }
};

// After every row is planned, or in place of that if rows have no strips of their own. A group's first row does all.
template <class Team>
SPANATTN_HD void plan_group(const Plan& plan, const Band& band, const Pattern& pattern, int64_t index, Team& team) {
  with_pattern_row(plan, index, [&](const Segment& segment, int head, int query_tile) {
    const RowGroup group = RowGroup::of(plan, segment.sequence, head, query_tile, index);
    if (query_tile != group.query_tiles.begin) return;
    Row* rows = plan.rows + index;
    const int count = group.query_tiles.size();
    bool must_share = plan.strips_per_row == 0;
    for (int n = team.member(); n < count && !must_share; n += team.size())
      must_share = rows[n].strip_count == kPending;
    if (team.ballot(must_share) == 0) return;
    Row shared = RowPlanner<Team>(plan, band, segment.sequence, group.query_tiles, head, team)
                     .write_strips(pattern, group.first_strip, kMaxTokens, true);
    shared.tile_count = kPending;
    for (int n = team.member(); n < count; n += team.size()) rows[n] = shared;
  });
}

// After every group is planned, a row that shares strips takes those in its band, and counts its tiles.
template <class Team>
SPANATTN_HD void take_strips(const Plan& plan, const Band& band, int64_t index, Team& team) {
  with_pattern_row(plan, index, [&](const Segment& segment, int /*head*/, int query_tile) {
    const Row shared = plan.rows[index];
    if (shared.tile_count != kPending) return;
    const Interval rows = queries_of(plan, segment.sequence, {query_tile, query_tile + 1});
    const Interval tiles = tiles_in_band(plan, band, segment.sequence, rows);
    const Strip* strips = plan.strips + shared.first_strip;
    const auto first_from = [&](int word) {
      return first_that(shared.strip_count, [&](int s) { return strips[s].words.begin >= word; });
    };
    const Interval own{first_from(words_of(tiles).begin), first_from(words_of(tiles).end)};
    int mine = 0;
    for (int s = own.begin + team.member(); s < own.end; s += team.size()) {
      mine += count_bits(strips[s].visit & bits_in_word(tiles, strips[s].words.begin));
    }
    uint64_t count = 0;
    team.exclusive_sum(mine, count);
    if (team.member() == 0) plan.rows[index] = {shared.first_strip + own.begin, own.size(), static_cast<int>(count)};
  });
}

// After every row is planned. Later windows come first, because under causal masks they are the longer.
template <class Team>
SPANATTN_HD void order_row(const Plan& plan, int64_t index, Team& team) {
  with_pattern_row(plan, index, [&](const Segment& segment, int /*head*/, int query_tile) {
    const int64_t first = index - query_tile;
    const int tiles = ceil_div(segment.sequence.queries.size(), plan.tile.queries);
    const Interval window = sort_window(query_tile, tiles);
    const int share = kSortWindow / team.size();
    const int ahead = ordinal_by_cost(query_tile, window.slice(team.member() * share, share),
                                      [&](int other) { return plan.rows[first + other].tile_count; });
    uint64_t ordinal = 0;
    team.exclusive_sum(ahead, ordinal);
    if (team.member() == 0) plan.row_order[first + tiles - window.end + ordinal] = query_tile;
  });
}

}  // namespace spanattn::plan

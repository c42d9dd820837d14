// Looking spans up in their bins.
#pragma once

#include "plan/span_bins.hpp"

namespace spanattn::plan {

// The spans that may touch one or more rows of a segment. A list may hold others too, and some twice.
class NearSpans {
 public:
  SPANATTN_HD NearSpans(const Plan& plan, Interval rows) : plan_(plan), rows_(rows) {
    if (plan.bin_count == 0) return;
    grid_ = BinGrid::of(plan);
    const int last_tile = rows.begin + (rows.size() - 1) / plan.tile.queries * plan.tile.queries;
    bin_rows_ = {grid_.row_of(plan, rows.begin), grid_.row_of(plan, last_tile) + 1};
  }

  // One list with all that touch `keys`.
  [[nodiscard]] SPANATTN_HD SpanList around(Interval keys) const { return list(bin_rows_, keys); }

  // Calls `visit(list, some of the rows)` with lists that together have all that touch `keys`.
  template <class Visit>
  SPANATTN_HD void for_each_list(Interval keys, const Visit& visit) const {
    for (int row = bin_rows_.begin; row < bin_rows_.end; ++row) {
      const int end = row + 1 == bin_rows_.end ? rows_.end : grid_.queries_of(plan_, row + 1).begin;
      visit(list({row, row + 1}, keys), Interval{greater(rows_.begin, grid_.queries_of(plan_, row).begin), end});
    }
  }

  // Those lists also have the spans that begin after `keys`, up to this one.
  [[nodiscard]] SPANATTN_HD int first_key_not_listed(Interval keys) const {
    return grid_.columns == 1 ? kMaxTokens : grid_.first_key(plan_, grid_.column_of(plan_, keys.end - 1) + 1);
  }

  // Makes `result` a new list of just those that touch `keys`, if there is room.
  template <class Team>
  SPANATTN_HD bool copy_touching(Interval keys, SpanList& result, Team& team) const {
    const int count = select(keys, nullptr, team);
    const uint64_t taken = team.broadcast(team.member() == 0 ? fetch_add(plan_.span_tally->listed, count) : 0, 0);
    if (taken + count > plan_.list_capacity) return false;
    result = {static_cast<uint32_t>(plan_.span_count + uint64_t{plan_.list_capacity} + taken), count};
    select(keys, plan_.span_ids + result.first, team);
    return true;
  }

 private:
  [[nodiscard]] SPANATTN_HD SpanList list(Interval bin_rows, Interval keys) const {
    if (plan_.bin_count == 0) return {0, plan_.span_count};
    if (keys.empty()) return {};
    const int first = bin_rows.begin * grid_.columns + grid_.column_of(plan_, keys.begin);
    const int last = (bin_rows.end - 1) * grid_.columns + grid_.column_of(plan_, keys.end - 1);
    const uint64_t begin = first == 0 ? 0 : plan_.bin_ends[first - 1];
    const auto count = static_cast<int64_t>(plan_.bin_ends[last] - begin);
    if (bin_rows.size() > 1 && count > plan_.span_count) return {0, plan_.span_count};
    return {static_cast<uint32_t>(plan_.span_count + begin), static_cast<int>(count)};
  }

  template <class Team>
  SPANATTN_HD int select(Interval keys, uint32_t* into, Team& team) const {
    int count = 0;
    for_each_list(keys, [&](SpanList list, Interval rows) {
      const auto is_new = [&](const Region& region) {
        return region.touched_keys(rows).overlaps(keys) &&
               !region.touched_keys({rows_.begin, rows.begin}).overlaps(keys);
      };
      for (int64_t first = 0; first < list.count; first += team.size()) {
        const int64_t n = first + team.member();
        const uint32_t id = n < list.count ? plan_.span_ids[list.first + n] : 0;
        const bool takes = n < list.count && is_new(plan_.spans[id].region);
        const uint32_t votes = team.ballot(takes);
        if (takes && into != nullptr) into[count + count_bits(votes & low_bits(team.member()))] = id;
        count += count_bits(votes);
      }
    });
    return count;
  }

  const Plan& plan_;
  Interval rows_;
  BinGrid grid_;
  Interval bin_rows_{0, 1};
};

}  // namespace spanattn::plan

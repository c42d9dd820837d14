// The caller's spans -> regions, listed in a grid of bins: measure, count, scan, fill.
#pragma once

#include "plan/plan.hpp"

namespace spanattn::plan {

SPANATTN_HD Span read_span(const SpanSource& source, int index, const Batch& batch) {
  constexpr int64_t kCausal = 1;
  constexpr int64_t kInverseCausal = 2;
  const Interval queries = source.is_transposed ? batch.whole_keys : batch.whole_queries;
  const Interval keys = source.is_transposed ? batch.whole_queries : batch.whole_keys;
  Region region{{queries.at(source.q_begin[index]), queries.at(source.q_end[index])},
                {keys.at(source.k_begin[index]), keys.at(source.k_end[index])}};
  const auto diagonal = [](int query, int key) { return clamp_to(int64_t{key} - query, -kMaxTokens, kMaxTokens); };
  const int64_t kind = source.kinds ? source.kinds[index] : 0;
  if ((kind & kCausal) != 0) region.upper = diagonal(region.queries.end, region.keys.end);
  if ((kind & kInverseCausal) != 0) region.lower = diagonal(region.queries.begin, region.keys.begin);
  if (source.is_transposed) region = region.transposed();
  return {{region.queries.clipped(batch.queries), region.keys.clipped(batch.keys), region.lower, region.upper},
          source.leaf};
}

// A bin is 2^row_shift query tiles by 2^column_shift words of keys, along the token axes. It lists the spans that touch
// any tile whose first query it holds.
struct BinGrid {
  int row_shift = 0;
  int column_shift = 0;
  int rows = 1;
  int columns = 1;

  // The finest rows whose lists leave half the room to columns. Needs the tally of rows.
  SPANATTN_HD static BinGrid rows_of(const Plan& plan) {
    BinGrid grid;
    while (2 * grid.ids_in_rows(plan) > plan.list_capacity) ++grid.row_shift;
    grid.rows = grid.row_of(plan, greater(plan.batch.queries - 1, 0)) + 1;
    return grid;
  }

  // With the finest columns that fit, and that still have a short list's worth of spans. Needs both tallies.
  SPANATTN_HD static BinGrid of(const Plan& plan) {
    BinGrid grid = rows_of(plan);
    const uint64_t ids = grid.ids_in_rows(plan);
    for (;; ++grid.column_shift) {
      grid.columns = grid.column_of(plan, greater(plan.batch.keys - 1, 0)) + 1;
      if (grid.columns == 1) return grid;
      if (uint64_t{Plan::kShortList} * grid.rows * grid.columns <= ids &&
          ids + plan.span_tally->more_in_columns[grid.column_shift] <= plan.list_capacity) {
        return grid;
      }
    }
  }

  // Packed sequences start their tiles anywhere, so one may reach this far below its bin.
  SPANATTN_HD static int overhang(const Plan& plan) { return plan.batch.is_packed ? plan.tile.queries - 1 : 0; }

  [[nodiscard]] SPANATTN_HD int row_of(const Plan& plan, int query) const {
    return query / plan.tile.queries >> row_shift;
  }
  [[nodiscard]] SPANATTN_HD int column_of(const Plan& plan, int key) const {
    return key / plan.word_keys() >> column_shift;
  }
  [[nodiscard]] SPANATTN_HD int first_key(const Plan& plan, int column) const {
    return clamp_to((int64_t{column} << column_shift) * plan.word_keys(), 0, kMaxTokens);
  }
  [[nodiscard]] SPANATTN_HD Interval queries_of(const Plan& plan, int row) const {
    const int64_t height = int64_t{plan.tile.queries} << row_shift;
    return {clamp_to(row * height, 0, kMaxTokens), clamp_to((row + 1) * height + overhang(plan), 0, kMaxTokens)};
  }
  [[nodiscard]] SPANATTN_HD Interval rows_touched(const Plan& plan, const Region& region) const {
    if (region.queries.empty() || region.keys.empty() || region.upper < region.lower) return {};
    return {row_of(plan, greater(region.queries.begin - overhang(plan), 0)), row_of(plan, region.queries.end - 1) + 1};
  }

 private:
  [[nodiscard]] SPANATTN_HD uint64_t ids_in_rows(const Plan& plan) const {
    return plan.span_count + plan.span_tally->more_in_rows[row_shift];
  }
};

// Adds the team's `more_at(shift)` to each tally. It must fall as the shift rises, and be 0 at the last.
template <class Team, class MoreAt>
SPANATTN_HD void add_to_tallies(uint64_t* tallies, Team& team, const MoreAt& more_at) {
  for (int shift = 0;; ++shift) {
    uint64_t sum = 0;
    team.exclusive_sum(more_at(shift), sum);
    if (sum == 0) return;
    if (team.member() == 0) fetch_add(tallies[shift], sum);
  }
}

// The tally starts as zeros. In these two, each of a team's threads has one span, or a place past the last.
template <class Team>
SPANATTN_HD void take_span(const Plan& plan, const SpanSource& source, int first_id, int64_t index, Team& team) {
  Span span;
  if (index < source.count) {
    span = read_span(source, static_cast<int>(index), plan.batch);
    plan.spans[first_id + index] = span;
    plan.span_ids[first_id + index] = static_cast<uint32_t>(first_id + index);
  }
  if (plan.bin_count == 0) return;
  add_to_tallies(plan.span_tally->more_in_rows, team, [&](int shift) {
    return greater(BinGrid{.row_shift = shift}.rows_touched(plan, span.region).size() - 1, 0);
  });
}

template <class Team>
SPANATTN_HD void tally_columns(const Plan& plan, int64_t id, Team& team) {
  const Region region = id < plan.span_count ? plan.spans[id].region : Region{};
  const BinGrid grid = BinGrid::rows_of(plan);
  const int64_t rows = grid.rows_touched(plan, region).size();
  // A span between two diagonals is no wider than this in any one row of bins.
  const int64_t width = int64_t{region.upper} - region.lower + grid.queries_of(plan, 0).size();
  const int64_t slanted_words = width / plan.word_keys();
  const int first_word = region.keys.begin / plan.word_keys();
  const int last_word = greater(region.keys.end - 1, 0) / plan.word_keys();
  add_to_tallies(plan.span_tally->more_in_columns, team, [&](int shift) {
    return rows * lesser<int64_t>((last_word >> shift) - (first_word >> shift), (slanted_words >> shift) + 1);
  });
}

// Several threads share a tall span: this one takes every `parts`-th of its rows of bins.
struct Share {
  int part = 0;
  int parts = 1;
};

template <class Visit>
SPANATTN_HD void for_each_bin(const Plan& plan, BinGrid grid, int id, Share share, const Visit& visit) {
  const Region region = plan.spans[id].region;
  const Interval rows = grid.rows_touched(plan, region);
  for (int64_t row = int64_t{rows.begin} + share.part; row < rows.end; row += share.parts) {
    const Interval keys = region.touched_keys(grid.queries_of(plan, static_cast<int>(row)));
    if (keys.empty()) continue;
    const int last = grid.column_of(plan, keys.end - 1);
    for (int column = grid.column_of(plan, keys.begin); column <= last; ++column) {
      visit(plan.bin_ends[row * grid.columns + column]);
    }
  }
}

// bin_ends starts as zeros, and afterwards holds the bins' sizes.
SPANATTN_HD void count_span(const Plan& plan, BinGrid grid, int id, Share share) {
  for_each_bin(plan, grid, id, share, [&](uint64_t& size) { fetch_add(size, 1); });
}

// Sizes -> starts. One team does all.
template <class Team>
SPANATTN_HD void scan_bins(const Plan& plan, Team& team) {
  const BinGrid grid = BinGrid::of(plan);
  const int count = grid.rows * grid.columns;
  uint64_t total = 0;
  for (int first = 0; first < count; first += team.size()) {
    const int bin = first + team.member();
    const uint64_t start = team.exclusive_sum(bin < count ? plan.bin_ends[bin] : 0, total);
    if (bin < count) plan.bin_ends[bin] = start;
  }
}

// Starts -> ends. The order inside a bin varies from run to run; no result depends on it.
SPANATTN_HD void bin_span(const Plan& plan, BinGrid grid, int id, Share share) {
  for_each_bin(plan, grid, id, share, [&](uint64_t& end) { plan.span_ids[plan.span_count + fetch_add(end, 1)] = id; });
}

}  // namespace spanattn::plan

// Lengths or offsets -> segments. Whatever the values, the segments cover each query exactly once.
#pragma once

#include "plan/plan.hpp"

namespace spanattn::plan {

// Where `index` stands when `window` is sorted by falling cost; of equal costs the later comes first.
template <class CostOf>
SPANATTN_HD int ordinal_by_cost(int index, Interval window, const CostOf& cost_of) {
  const int cost = cost_of(index);
  int ordinal = 0;
  for (int other = window.begin; other < window.end; ++other) {
    const int other_cost = cost_of(other);
    ordinal += other_cost > cost || (other_cost == cost && other > index) ? 1 : 0;
  }
  return ordinal;
}

SPANATTN_HD Interval sort_window(int index, int count) {
  return Interval{0, count}.slice(index / kSortWindow * kSortWindow, kSortWindow);
}

// Offset s ends entry s and begins entry s + 1; the first and last entries are the tokens outside every sequence.
template <class Team>
SPANATTN_HD void read_packed(const Plan& plan, Team& team) {
  const Batch& batch = plan.batch;
  Sequence* sequences = plan.unsorted_sequences;
  const int last = batch.packed_sequences;
  int q_highest = batch.whole_queries.begin;
  int k_highest = batch.whole_keys.begin;
  for (int64_t first = 0; first <= last; first += team.size()) {
    const int64_t s = first + team.member();
    const int q = team.inclusive_max(batch.whole_queries.at(s <= last ? batch.q_bounds[s] : 0), q_highest);
    const int k = team.inclusive_max(batch.whole_keys.at(s <= last ? batch.k_bounds[s] : 0), k_highest);
    if (s > last) continue;
    if (s == 0) {
      sequences[0] = {.whole_queries = {batch.whole_queries.begin, q}};
    } else {
      sequences[s].whole_queries.end = q;
      sequences[s].whole_keys.end = k;
    }
    if (s == last) {
      sequences[s + 1] = {.whole_queries = {q, batch.whole_queries.end}};
    } else {
      sequences[s + 1].batch = 0;
      sequences[s + 1].index = static_cast<int>(s);
      sequences[s + 1].whole_queries.begin = q;
      sequences[s + 1].whole_keys.begin = k;
    }
  }
}

SPANATTN_HD Sequence padded_sequence(const Batch& batch, int row) {
  Sequence sequence = batch.uniform_sequence(row);
  if (batch.q_bounds) sequence.whole_queries.end = batch.whole_queries.at(batch.q_bounds[row]);
  if (batch.k_bounds) sequence.whole_keys.end = batch.whole_keys.at(batch.k_bounds[row]);
  return sequence;
}

// From its whole ranges.
SPANATTN_HD Sequence clipped(Sequence sequence, const Batch& batch) {
  sequence.queries = sequence.whole_queries.clipped(batch.queries);
  sequence.keys = sequence.whole_keys.clipped(batch.keys);
  return sequence;
}

template <class Team>
SPANATTN_HD void read_padded(const Plan& plan, Team& team) {
  const Batch& batch = plan.batch;
  for (int b = team.member(); b < batch.rows; b += team.size()) {
    const Sequence sequence = padded_sequence(batch, b);
    plan.unsorted_sequences[b] = sequence;
    plan.unsorted_sequences[batch.rows + b] = {.batch = b,
                                               .whole_queries = {sequence.whole_queries.end, batch.whole_queries.end}};
  }
}

// One team makes all segments.
template <class Team>
SPANATTN_HD void make_segments(const Plan& plan, Team& team) {
  if (plan.batch.is_packed) {
    read_packed(plan, team);
  } else {
    read_padded(plan, team);
  }
  team.sync();

  Sequence* unsorted = plan.unsorted_sequences;
  for (int s = team.member(); s < plan.segment_count; s += team.size()) unsorted[s] = clipped(unsorted[s], plan.batch);
  team.sync();

  // Sorting many short sequences would take a good part of their attention's time.
  const bool sorts = plan.segment_count <= kSortWindow ||
                     int64_t{plan.batch.rows} * plan.batch.keys > int64_t{kShortTokens} * plan.segment_count;
  for (int s = team.member(); s < plan.segment_count; s += team.size()) {
    const Interval window = sorts ? sort_window(s, plan.segment_count) : Interval{s, s + 1};
    const int ordinal = ordinal_by_cost(s, window, [&](int other) { return unsorted[other].keys.size(); });
    plan.segments[window.begin + ordinal].sequence = unsorted[s];
  }
  team.sync();

  uint64_t rows = 0;
  for (int first = 0; first <= plan.segment_count; first += team.size()) {
    const int s = first + team.member();
    const int queries = s < plan.segment_count ? plan.segments[s].sequence.queries.size() : 0;
    const int tiles = queries > plan.decoded_queries ? ceil_div(queries, plan.tile.queries) : 0;
    const uint64_t long_tiles = tiles > 0 && !plan.segments[s].sequence.is_short() ? tiles : 0;
    const uint64_t both = team.exclusive_sum(long_tiles << 32 | tiles, rows);
    if (s > plan.segment_count) continue;
    plan.segments[s].first_row = static_cast<int>(both & UINT32_MAX);
    plan.segments[s].first_long_row = static_cast<int>(both >> 32);
  }
}

SPANATTN_HD int count_segments(const Plan& plan) {
  return plan.batch.is_uniform() ? plan.batch.rows : plan.segment_count;
}

SPANATTN_HD Sequence sequence_at(const Plan& plan, int segment) {
  return plan.batch.is_uniform() ? plan.batch.uniform_sequence(segment) : plan.segments[segment].sequence;
}

SPANATTN_HD int first_row_at(const Plan& plan, int segment) {
  return plan.skips_short ? plan.segments[segment].first_long_row : plan.segments[segment].first_row;
}

SPANATTN_HD int count_rows(const Plan& plan) {
  return plan.batch.is_uniform() ? static_cast<int>(plan.max_rows) : first_row_at(plan, plan.segment_count);
}

// `row` must be below count_rows().
SPANATTN_HD Segment segment_of(const Plan& plan, int row) {
  const Batch& batch = plan.batch;
  if (batch.is_uniform()) {
    const int tiles = ceil_div(batch.queries, plan.tile.queries);
    const int b = row / tiles;
    return {batch.uniform_sequence(b), b * tiles};
  }
  const int segment = first_that(plan.segment_count, [&](int n) { return first_row_at(plan, n) > row; }) - 1;
  return {plan.segments[segment].sequence, first_row_at(plan, segment)};
}

}  // namespace spanattn::plan

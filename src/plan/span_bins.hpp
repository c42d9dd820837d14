// The caller's spans -> regions, binned by query tile: count, scan, fill.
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

// Several threads share a tall span: this one takes every `parts`-th of its bins.
struct Share {
  int part = 0;
  int parts = 1;
};

template <class Visit>
SPANATTN_HD void for_each_bin(const Plan& plan, const Region& region, Share share, const Visit& visit) {
  if (plan.bin_count == 0 || region.queries.empty() || region.keys.empty()) return;
  const int last = (region.queries.end - 1) / plan.tile.queries;
  for (int bin = region.queries.begin / plan.tile.queries + share.part; bin <= last; bin += share.parts) visit(bin);
}

// bin_ends starts as zeros, and afterwards holds the bins' sizes.
SPANATTN_HD void count_span(const Plan& plan, const Span& span, int id, Share share) {
  if (share.part == 0) {
    plan.spans[id] = span;
    plan.span_ids[id] = id;
  }
  for_each_bin(plan, span.region, share, [&](int bin) { fetch_add(plan.bin_ends[bin], 1); });
}

// Sizes -> starts. One team does all.
template <class Team>
SPANATTN_HD void scan_bins(const Plan& plan, Team& team) {
  uint64_t total = 0;
  for (int first = 0; first < plan.bin_count; first += team.size()) {
    const int bin = first + team.rank();
    const uint64_t start = team.exclusive_sum(bin < plan.bin_count ? plan.bin_ends[bin] : 0, total);
    if (bin < plan.bin_count) plan.bin_ends[bin] = start;
  }
}

// Starts -> ends. The order inside a bin varies from run to run; no result depends on it.
SPANATTN_HD void bin_span(const Plan& plan, int id, Share share) {
  for_each_bin(plan, plan.spans[id].region, share, [&](int bin) {
    const uint64_t position = fetch_add(plan.bin_ends[bin], 1);
    if (position < plan.list_capacity) plan.span_ids[plan.span_count + position] = id;
  });
}

// A list with every span that touches `rows`, some perhaps twice.
SPANATTN_HD SpanList spans_near(const Plan& plan, Interval rows) {
  const SpanList every{0, plan.span_count};
  if (plan.bin_count == 0) return every;
  const int first_bin = rows.begin / plan.tile.queries;
  const uint64_t begin = first_bin == 0 ? 0 : plan.bin_ends[first_bin - 1];
  const uint64_t end = plan.bin_ends[(rows.end - 1) / plan.tile.queries];
  if (end > plan.list_capacity) return every;
  return {static_cast<uint32_t>(plan.span_count + begin), static_cast<int>(end - begin)};
}

}  // namespace spanattn::plan

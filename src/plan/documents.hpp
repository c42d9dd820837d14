// Ids of documents -> the keys of each query's own document.
#pragma once

#include "plan/plan.hpp"

namespace spanattn::plan {

// One team finds where a batch row's documents begin, and another where they end, by counting from the row's end.
template <class Team>
SPANATTN_HD void find_documents(const Plan& plan, const Leaf& leaf, int row, bool finds_ends, Team& team) {
  constexpr int kRun = 8;  // a member's tokens in one scan
  const BlockMap& map = leaf.blocks;
  const Integers ids{map.data + row * map.batch_stride, map.key_stride, leaf.has_wide_ids};
  const int tokens = plan.batch.whole_queries.size();
  const auto token_at = [&](int64_t place) { return finds_ends ? tokens - 1 - place : place; };
  const int needed = finds_ends ? tokens - map.first_query : map.first_query + plan.batch.queries;
  int carry = 0;
  for (int64_t round = 0; round < needed; round += int64_t{kRun} * team.size()) {
    const int64_t first = round + int64_t{kRun} * team.member();
    // A member scans the run before its own, so that the result holds for its own first token.
    int64_t values[2 * kRun];
    SPANATTN_UNROLL
    for (int n = 0; n < 2 * kRun; ++n) values[n] = ids[token_at(clamp_to(first - kRun + n, 0, tokens - 1))];
    int start = 0;
    const auto pass = [&](int n) {
      if (values[n] != values[n - 1]) start = static_cast<int>(first - kRun + n);
    };
    SPANATTN_UNROLL
    for (int n = 1; n <= kRun; ++n) pass(n);
    start = team.inclusive_max(start, carry);
    SPANATTN_UNROLL
    for (int n = kRun; n < 2 * kRun; ++n) {
      pass(n);
      const int64_t query = token_at(first - kRun + n) - map.first_query;
      if (query < 0 || query >= plan.batch.queries) continue;
      Interval& keys = plan.document_of(leaf, row, static_cast<int>(query));
      (finds_ends ? keys.end : keys.begin) = (finds_ends ? tokens - start : start) - map.first_key;
    }
  }
}

}  // namespace spanattn::plan

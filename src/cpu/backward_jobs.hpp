// The backward pass's jobs. Each has a row of keys, and takes turns with the others to add to dq.
#pragma once

#include <span>
#include <vector>

#include "cpu/tiles.hpp"
#include "cpu/turns.hpp"

namespace spanattn::cpu {

inline std::span<const Addend> addends_of(const Problem& problem) {
  return std::span(problem.options.addends).first(problem.options.addend_count);
}

// In the backward pass's plan, a sequence's `queries` are its keys and its `keys` are its queries.
struct BackwardJob {
  const plan::Segment* segment;
  int row;
  int key_head;
  // If no other job sees its queries, it begins and finishes them itself, and their sums never leave its cache.
  bool owns_queries;
  Turn dq;       // a step for each query head and tile
  Turn addends;  // whole jobs take turns
};

std::vector<BackwardJob> list_backward_jobs(const Problem& problem, const std::vector<plan::Segment>& segments);

struct QueryTile {
  int batch;
  plan::Interval tokens;
};

// The tiles of all queries that no job owns.
std::vector<QueryTile> list_unowned(const Problem& problem, std::span<const BackwardJob> jobs);

}  // namespace spanattn::cpu

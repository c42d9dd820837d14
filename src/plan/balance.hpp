// Sharing a mask's work among devices.
#pragma once

#include <span>

#include "plan/geometry.hpp"

namespace spanattn::plan {

// For each `unit` queries, their visible cells over all batch rows and heads; for each `unit` keys, whether any query
// sees one. Both err upwards: a pattern is taken to show all of each tile that it touches.
void count_cells(const Geometry& geometry, int unit, std::span<double> query_cells, std::span<uint8_t> seen_keys);

// Gives each rank as many units as any other, to within one, and as nearly as it can the same cost, in few stretches.
// Ranks are numbered in the order of their first units.
void deal(std::span<const double> costs, int ranks, std::span<int32_t> owners);

}  // namespace spanattn::plan

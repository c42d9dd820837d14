#pragma once

#include <functional>

#include "plan/work.hpp"

namespace spanattn::plan {

// Fills in a plan that is laid out in host memory, from a geometry whose tensors lie there too.
void plan_on_host(const Geometry& geometry, const Plan& plan);

// Plans the geometry, and calls `visit(item, the number of heads that it stands for)`.
void for_each_item(const Geometry& geometry, TileShape tile, const std::function<void(const WorkItem&, int)>& visit);

struct TileCounts {
  int64_t full = 0;
  int64_t partial = 0;
};

// The tiles that a kernel would visit, over all batch rows and heads.
TileCounts count_tiles(const Geometry& geometry, TileShape tile);

}  // namespace spanattn::plan

// What is too large to plan. It all follows from shapes, so a call is refused before anything is allocated.
#pragma once

#include "core/error.hpp"
#include "plan/neighborhood.hpp"
#include "plan/plan.hpp"

namespace spanattn::route {

inline plan::Plan checked_plan(const plan::Geometry& geometry, plan::TileShape tile, void* memory) {
  constexpr size_t kMostGibibytes = 16;
  const plan::Plan plan(geometry, tile, memory);
  if (plan.bytes > kMostGibibytes << 30) {
    bad_value("the mask's plan would take ", ceil_div(plan.bytes, size_t{1} << 30), " GiB, and the limit is ",
              kMostGibibytes, "; use fewer spans or a coarser mask, or attend in parts");
  }
  // The sm80 kernels find a tile's list of spans by its strip's number, in 16 bits.
  constexpr int64_t kMostTiles = int64_t{plan::kTilesPerWord} << 16;
  if (plan.bin_count > 0 && plan.batch.keys > kMostTiles * tile.keys) {
    bad_value("a mask of more than ", plan::Plan::kShortList, " spans can have at most ", kMostTiles * tile.keys,
              " tokens here, but there are ", plan.batch.keys, "; attend in parts");
  }
  return plan;
}

inline void check_runs(plan::Video video) {
  constexpr int64_t kMostRuns = int64_t{1} << 27;
  if (video.blocks() * video.most_runs() > kMostRuns) {
    bad_value("a neighborhood of ", video.tokens, " tokens and ", video.frames, " frames has up to ",
              video.blocks() * video.most_runs(), " runs of blocks, and the limit is ", kMostRuns);
  }
}

}  // namespace spanattn::route

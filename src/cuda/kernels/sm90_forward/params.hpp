// What the host hands to a forward kernel.
#pragma once

#include <cuda.h>

#include "cuda/host/grid.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/kernels/sm90_forward/config.hpp"
#include "plan/equal_jobs.hpp"

namespace spanattn::sm90 {

// A box's height is fixed, so a page's part of a tile is put together from boxes of several.
struct PageMaps {
  static constexpr int kCount = 3;

  CUtensorMap of[kCount];
  int heights[kCount];  // falling to 1
};

struct ForwardParams : cuda::ForwardParams {
  CUtensorMap q_map, k_map, v_map, out_map;  // see tensor_map.hpp
  PageMaps k_pages, v_pages;                 // instead of k_map and v_map
  plan::EqualJobs equal_jobs;                // if they are, and none is cut
  bool drains_jobs;                          // a handover lacks the registers to merge, or to add sinks
};

void launch_forward(const Kernel& kernel, const cuda::Grid& grid, const cuda::ForwardParams& common);

}  // namespace spanattn::sm90

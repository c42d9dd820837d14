// What the host hands to a backward kernel.
#pragma once

#include <cuda.h>

#include "cuda/host/grid.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/kernels/sm90_backward/config.hpp"

namespace spanattn::sm90 {

struct BackwardParams : cuda::BackwardParams {
  CUtensorMap q_map, k_map, v_map, dout_map;  // all clip; see tensor_map.hpp
  int job_heads, ticket_jobs;                 // as in plan::WorkOrder
  int last_steps;                             // of a job that sweeps, one for each head; otherwise 0
};

void launch_backward(const Kernel& kernel, const cuda::Grid& grid, const cuda::BackwardParams& common);

}  // namespace spanattn::sm90

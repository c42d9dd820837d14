// What the host hands to a forward kernel.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "cuda/sm90/config.hpp"
#include "plan/work.hpp"

namespace spanattn::sm90 {

struct ForwardParams {
  CUtensorMap q_map, k_map, v_map, out_map;  // see tensor_map.hpp
  TokenTensor out;
  TokenTensor lse;
  float scale;       // positive
  float scale_log2;  // scale * log2(e)
  // Starts at zero and counts the tickets taken after each cluster's first. If null, tickets are dealt in rotation.
  int* taken_tickets;
  plan::WorkOrder order;
  plan::Plan plan;
  plan::Pattern pattern;
};

struct ForwardKernel {
  int dtype;
  ForwardConfig config;
  const void* function;
  int shared_bytes;
};

// Defined by one object file for each kernel.
template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
ForwardKernel forward_kernel();

}  // namespace spanattn::sm90

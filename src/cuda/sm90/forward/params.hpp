// What the host hands to a forward kernel.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/sm90/forward/config.hpp"
#include "cuda/sm90/schedule.hpp"

namespace spanattn::sm90 {

struct ForwardParams {
  CUtensorMap q_map, k_map, v_map, out_map;  // see tensor_map.hpp
  TokenTensor out, lse, lse_parts;
  bool merges;
  Scale scale;  // its sign is in q
  Schedule schedule;
  cuda::ScoreChanges changes;
};

struct ForwardKernel {
  KernelImage image;
  ForwardConfig config;
};

// Defined by one object file for each kernel.
template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
ForwardKernel forward_kernel();

}  // namespace spanattn::sm90

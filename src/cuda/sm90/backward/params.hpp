// What the host hands to a backward kernel.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "cuda/backward_rows.hpp"
#include "cuda/sm90/backward/config.hpp"
#include "cuda/sm90/schedule.hpp"

namespace spanattn::sm90 {

struct BackwardParams {
  CUtensorMap q_map, k_map, v_map, dout_map;  // all clip; see tensor_map.hpp
  TokenTensor dk, dv;
  cuda::QueryRows rows;
  Scale scale;
  Schedule schedule;
};

struct BackwardKernel {
  KernelImage image;
  BackwardConfig config;
};

// Defined by one object file for each kernel.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
BackwardKernel backward_kernel();

}  // namespace spanattn::sm90

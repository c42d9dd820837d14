// What the host hands to a backward kernel.
#pragma once

#include <cuda.h>

#include "cuda/params.hpp"
#include "cuda/sm90/backward/config.hpp"

namespace spanattn::sm90 {

struct BackwardParams : cuda::BackwardParams {
  CUtensorMap q_map, k_map, v_map, dout_map;  // all clip; see tensor_map.hpp
  Divisor ticket_heads;
};

// Instantiated by cmake/Kernels.cmake.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage backward_kernel();

}  // namespace spanattn::sm90

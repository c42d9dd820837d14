// What the host hands to a forward kernel.
#pragma once

#include <cuda.h>

#include "cuda/params.hpp"
#include "cuda/sm90/forward/config.hpp"

namespace spanattn::sm90 {

struct ForwardParams : cuda::ForwardParams {
  CUtensorMap q_map, k_map, v_map, out_map;  // see tensor_map.hpp
};

// Defined by one object file for each kernel.
template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
cuda::KernelImage forward_kernel();

}  // namespace spanattn::sm90

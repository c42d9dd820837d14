// What the host hands to an 8-bit kernel.
#pragma once

#include <cuda.h>

#include "cuda/host/grid.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/kernels/sm90_eight_bit/config.hpp"

namespace spanattn::sm90 {

struct EightBitParams : cuda::EightBitParams {
  CUtensorMap q_map, out_map;  // see tensor_map.hpp
};

void launch_eight_bit(const Kernel& kernel, const cuda::Grid& grid, const cuda::EightBitParams& common);

}  // namespace spanattn::sm90

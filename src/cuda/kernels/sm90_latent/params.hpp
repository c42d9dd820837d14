#pragma once

#include <cuda.h>

#include "cuda/host/grid.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/kernels/sm90_latent/config.hpp"

namespace spanattn::sm90 {

struct LatentParams : cuda::MixedParams {
  // For tiles whose keys follow each other in one page.
  bool has_maps;
  bool reads_once;  // no other block needs the same keys
  CUtensorMap k_map, v_map;
};

void launch_latent(const Kernel& kernel, const cuda::Grid& grid, const cuda::MixedParams& common);

}  // namespace spanattn::sm90

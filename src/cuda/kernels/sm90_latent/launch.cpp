#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_latent/params.hpp"

namespace spanattn::sm90 {

void launch_latent(const Kernel& kernel, const cuda::Grid& grid, const cuda::MixedParams& common) {
  LatentParams params{common};
  params.has_maps = params.stored.format == KeyFormat::kPlain && !params.listing && params.k.batch > 0 &&
                    params.k.tokens >= kernel.tile.keys;
  params.reads_once = params.walk == cuda::Walk::kShares && params.decoding.packs_per_key_head() == 1;
  if (params.has_maps) {
    params.k_map = make_plain_map(params.k, kernel.tile.keys);
    if (!kernel.takes_values_from_keys) params.v_map = make_plain_map(params.v, kernel.tile.keys);
  }
  grid.launch(&params);
}

}  // namespace spanattn::sm90

#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_latent/params.hpp"

namespace spanattn::sm90 {

void launch_latent(const Kernel& kernel, const cuda::Grid& grid, const cuda::MixedParams& common) {
  LatentParams params{common};
  params.has_maps = params.stored.format == KeyFormat::kPlain && !params.listing && params.k.batch > 0 &&
                    params.k.tokens >= kernel.tile.keys;
  const int tuning = getenv("SPANATTN_TUNE") ? atoi(getenv("SPANATTN_TUNE")) : 0;
  params.reads_once = params.walk == cuda::Walk::kShares && params.decoding.packs_per_key_head() == 1;
  const bool shares_tiles = params.walk == cuda::Walk::kShares && params.decoding.packs_per_key_head() % 2 == 0;
  params.cluster_blocks = shares_tiles && params.has_maps && kernel.takes_values_from_keys && (tuning & 2) == 0 ? 2 : 1;
  if (params.has_maps) {
    params.k_map = make_plain_map(params.k, kernel.tile.keys);
    if (!kernel.takes_values_from_keys) params.v_map = make_plain_map(params.v, kernel.tile.keys);
  }
  cuda::Grid clustered = grid;
  clustered.cluster_blocks = params.cluster_blocks;
  clustered.clusters /= params.cluster_blocks;
  clustered.launch(&params);
}

}  // namespace spanattn::sm90

#include <algorithm>

#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_forward/params.hpp"

namespace spanattn::sm90 {
namespace {

// A whole page or tile is one box, and what an edge leaves of one takes few.
PageMaps make_page_maps(const TokenTensor& cache, int tile_keys) {
  const int tallest = std::min(cache.tokens, tile_keys);
  PageMaps maps{.heights = {tallest, tallest > 64 ? 16 : tallest > 16 ? 8 : std::min(tallest, 4), 1}};
  for (int n = 0; n < PageMaps::kCount; ++n) maps.of[n] = make_plain_map(cache, maps.heights[n]);
  return maps;
}

}  // namespace

void launch_forward(const Kernel& kernel, const cuda::Grid& grid, const cuda::ForwardParams& common) {
  ForwardParams params{common};
  const plan::PackedHeads packed = params.schedule.packed;
  params.q_map = make_plain_map(params.q, packed.queries(kernel.tile.queries) / kernel.blocks, packed.count);
  // A map that is never used must still be valid to prefetch.
  const bool has_keys = params.schedule.plan.batch.keys > 0 && !params.pages;
  params.k_map = has_keys ? make_clipping_map(params.k, kernel.tile.keys / kernel.blocks) : params.q_map;
  params.v_map = has_keys ? make_clipping_map(params.v, kernel.tile.keys / kernel.blocks) : params.q_map;
  if (params.pages) {
    params.k_pages = make_page_maps(params.k, kernel.tile.keys);
    params.v_pages = make_page_maps(params.v, kernel.tile.keys);
  }
  if (params.out.dtype != SPANATTN_FLOAT32) params.out_map = make_plain_map(params.out, kWarpRows);
  const cuda::Schedule& schedule = params.schedule;
  if (grid.problem.geometry.has_equal_jobs() && schedule.last_wave.most_pieces == 1)
    params.equal_jobs = plan::EqualJobs(schedule.order, schedule.plan);
  params.drains_jobs = params.merges || params.changes.options.sinks.rows > 0;
  grid.launch(&params);
}

}  // namespace spanattn::sm90

#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_backward/params.hpp"

namespace spanattn::sm90 {

void launch_backward(const Kernel& kernel, const cuda::Grid& grid, const cuda::BackwardParams& common) {
  const auto [block_keys, tile_queries] = kernel.tile;
  BackwardParams params{common};
  params.job_heads = params.schedule.order.heads_per_job();
  params.ticket_jobs = params.schedule.order.jobs_per_ticket();
  params.last_steps = params.job_heads > 1 ? params.job_heads : 0;
  params.k_map = make_clipping_map(params.k, block_keys);
  params.v_map = make_clipping_map(params.v, block_keys);
  if (params.q.tokens > 0) {
    params.q_map = make_clipping_map(params.q, tile_queries);
    params.dout_map = make_clipping_map(params.dout, tile_queries);
  }
  grid.launch(&params);
}

}  // namespace spanattn::sm90

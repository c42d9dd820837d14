// The backward kernel: deals its warps their roles.
#pragma once

#include "cuda/kernels/sm90_backward/consumer.cuh"
#include "cuda/kernels/sm90_backward/producers.cuh"

namespace spanattn::sm90 {

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) backward_attention(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<BackwardShared<T>*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if (!params.side) ptx::await_previous_kernel();
  ptx::let_next_kernel_start();

  const int warp = WarpTeam::uniform(static_cast<int>(threadIdx.x / cuda::kWarpSize));
  if (warp < 4) {
    ptx::give_up_registers<24>();
    // In another order ptxas joins the roles again at their end, and the loader loses its uniform registers.
    if (warp == 0) {
      if (ptx::is_elected()) BackwardLoader<T>(params, shared).run();
      return;
    }
    if (warp >= 2) return DqOutput<T>(params, shared, 4 * (warp - 2)).add_all();
    stream_statistics<T>(shared);
    if (blockIdx.x == 0) ptx::await_previous_kernel();  // so that this kernel's end implies that one's
  } else {
    ptx::claim_registers<240>();
    BackwardConsumer<T>(params, shared, warp - 4).run();
  }
}

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = BackwardTraits<kDtype, kConfig>;
  return Traits::template image<BackwardShared<Traits>>(backward_attention<Traits>, launch_backward);
}

}  // namespace spanattn::sm90

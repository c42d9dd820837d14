// The backward kernel: deals its warps their roles.
#pragma once

#include "cuda/sm90/backward/consumer.cuh"
#include "cuda/sm90/backward/producers.cuh"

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
  ptx::await_previous_kernel();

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
  } else {
    ptx::claim_registers<240>();
    BackwardConsumer<T>(params, shared, warp - 4).run();
  }
}

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage backward_kernel() {
  using Traits = BackwardTraits<kDtype, kConfig>;
  static_assert(sizeof(BackwardShared<Traits>) <= 227 * 1024);
  const cuda::KernelImage own{.threads = Traits::kThreads,
                              .starts_early = true,
                              .dq_layout = kConfig.dq_layout,
                              .dq_marks = Traits::kGroups,
                              .can_cut = Traits::kCanCut,
                              .can_sweep = !kConfig.is_general};
  return Traits::template image<BackwardShared<Traits>>(backward_attention<Traits>, own);
}

}  // namespace spanattn::sm90

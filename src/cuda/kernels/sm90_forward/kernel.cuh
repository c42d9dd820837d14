// The forward kernel: deals its warps their roles.
#pragma once

#include "cuda/kernels/sm90_forward/consumer.cuh"
#include "cuda/kernels/sm90_forward/producers.cuh"

namespace spanattn::sm90 {

// Persistent: one block for each multiprocessor, until the tickets run out.
template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) forward_attention(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<ForwardShared<T>*>(memory);
  // In a cluster, no block may start before, or leave while, the other can signal its barriers.
  const auto sync_blocks = [] {
    if constexpr (T::kBlocks > 1) ptx::sync_cluster();
  };

  if (threadIdx.x == 0) {
    ptx::prefetch_map(params.q_map);
    ptx::prefetch_map(params.k_map);
    ptx::prefetch_map(params.v_map);
    shared.init();
    ptx::fence_barrier_init();
  }
  __syncthreads();
  sync_blocks();
  ptx::await_previous_kernel();

  // Asked again in each role: a value that both read would be spilled.
  const auto own_warp = [] { return WarpTeam::uniform(ptx::thread_afresh() / cuda::kWarpSize); };
  if (own_warp() < 4) {
    ptx::give_up_registers<kProducerRegisters<T>>();
    const int warp = own_warp();
    if (!ptx::is_elected()) return;
    if (warp == 0 && T::block_in_cluster() == 0)
      schedule_jobs<T>(params.schedule, shared.jobs, T::kRedoesTiles ? Job::kFirstTry : Job::kCareful,
                       params.equal_jobs);
    if (warp == 1) load_queries<T>(params, shared);
    // Loops of their own, so that pages cost other calls nothing.
    const bool is_paged = T::kBlocks == 1 && params.pages;
    if (warp == 2 && !is_paged) load_keys<T, false>(params, shared);
    if (warp == 3 && !is_paged) load_values<T, false>(params, shared);
    if (warp == 3 && is_paged) load_values<T, true>(params, shared);
    if (warp == 2 && is_paged) load_keys<T, true>(params, shared);
    sync_blocks();
  } else {
    ptx::claim_registers<kConsumerRegisters<T>>();
    Consumer<T>(params, shared, own_warp() - 4).run();
    sync_blocks();
  }
}

template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = ForwardTraits<kDtype, kConfig>;
  return Traits::template image<ForwardShared<Traits>>(forward_attention<Traits>, launch_forward);
}

}  // namespace spanattn::sm90

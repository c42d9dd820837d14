// The 8-bit forward kernel: deals its warps their roles.
#pragma once

#include "cuda/kernels/sm90_eight_bit/consumer.cuh"
#include "cuda/kernels/sm90_eight_bit/producers.cuh"

namespace spanattn::sm90 {

// Persistent: one block for each multiprocessor, until the tickets run out.
template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) eight_bit_attention(const __grid_constant__ EightBitParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<EightBitShared<T>*>(memory);
  // In a cluster, no block may start before, or leave while, the other can signal its barriers.
  const auto sync_blocks = [] {
    if constexpr (T::kBlocks > 1) ptx::sync_cluster();
  };

  shared.init();
  __syncthreads();
  sync_blocks();
  ptx::await_previous_kernel();

  // Asked again in each role: a value that both read would be spilled.
  const auto own_warp = [] { return WarpTeam::uniform(ptx::thread_afresh() / cuda::kWarpSize); };
  if (own_warp() < 4) {
    ptx::give_up_registers<kProducerRegisters<T>>();
    const int warp = own_warp();
    if (!ptx::is_elected()) return;
    if (warp == 0 && T::block_in_cluster() == 0) schedule_jobs<T>(params.schedule, shared.jobs, Job::kCareful);
    if (warp == 1) load_queries<T>(params, shared);
    if (warp == 2) load_records<T>(params, shared);
    sync_blocks();
  } else {
    ptx::claim_registers<kConsumerRegisters<T>>();
    EightBitConsumer<T>(params, shared, own_warp() - 4).run();
    sync_blocks();
  }
}

template <spanattn_dtype kDtype, const EightBitConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = EightBitTraits<kDtype, kConfig>;
  return Traits::template image<EightBitShared<Traits>>(eight_bit_attention<Traits>, launch_eight_bit);
}

}  // namespace spanattn::sm90

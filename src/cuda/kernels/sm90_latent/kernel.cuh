// The kernel for wide heads: deals its warps their roles.
#pragma once

#include "cuda/kernels/sm90_latent/consumer.cuh"
#include "cuda/kernels/sm90_latent/producer.cuh"

namespace spanattn::sm90 {

template <class T>
__global__ void __launch_bounds__(3 * kGroupThreads, 1) latent_attention(const __grid_constant__ LatentParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<LatentShared<T>*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::await_previous_kernel();

  const int group = WarpTeam::uniform(static_cast<int>(threadIdx.x / kGroupThreads));
  if (group == 0) {
    ptx::give_up_registers<88>();
    LatentProducer<T>(params, shared).run();
  } else {
    ptx::claim_registers<208>();
    LatentConsumer<T>(params, shared, group - 1).run();
  }
}

template <spanattn_dtype kDtype, const LatentConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = LatentTraits<kDtype, kConfig>;
  return Traits::template image<LatentShared<Traits>>(latent_attention<Traits>, launch_latent);
}

}  // namespace spanattn::sm90

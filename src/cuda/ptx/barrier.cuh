// Barriers and fences in shared memory and across a cluster (sm90).
#pragma once

#include <cstdint>

#include "cuda/ptx/basic.cuh"

namespace spanattn::ptx {

// A phase ends when `arrivals` threads have arrived and all expected bytes have landed.
class Barrier {
 public:
  SPANATTN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  SPANATTN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // The phase also waits for this thread's cp.async copies so far. That counts as no arrival.
  SPANATTN_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  SPANATTN_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Predicated, because a branch here would sit between matrix products in flight.
  SPANATTN_DEVICE void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()),
                 "r"(int{condition})
                 : "memory");
  }

  // At the same barrier of a block of the cluster. Publishes no writes to that block without fence_cluster().
  SPANATTN_DEVICE void arrive_at_if(int block, bool condition) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 a; setp.ne.s32 p, %2, 0; mapa.shared::cluster.u32 a, %0, %1;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(address()),
        "r"(block), "r"(int{condition})
        : "memory");
  }

  // Until the phase of this parity has ended. `kFromCluster`: also acquires what other blocks published.
  // With a time limit the thread sleeps until woken; without one it polls, and takes issue slots from its neighbours.
  template <bool kFromCluster = false>
  SPANATTN_DEVICE void wait(uint32_t parity) const {
    if constexpr (kFromCluster) {
      asm volatile(
          "{ .reg .pred p; W: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1, 1000000; @!p bra "
          "W; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000000; @!p bra W; }" ::"r"(
              address()),
          "r"(parity)
          : "memory");
    }
  }

  // As wait(), but returns at once. The answer takes as long as a load, so ask well before it is needed.
  SPANATTN_DEVICE bool has_ended(uint32_t parity) const {
    int has_ended = 0;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.s32 %0, 1, 0, p; }"
                 : "=r"(has_ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return has_ended != 0;
  }

  SPANATTN_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// True in one lane of the warp. Unlike `lane == 0`, it lets the compiler keep what follows in uniform registers.
SPANATTN_DEVICE bool is_elected() {
  int elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Named barriers; __syncthreads() has number 0.
SPANATTN_DEVICE void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads)); }
SPANATTN_DEVICE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads));
}

SPANATTN_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
SPANATTN_DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }
SPANATTN_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The same variable in another block of the cluster.
template <class T>
SPANATTN_DEVICE T* in_block(T* shared, int block) {
  T* mapped = nullptr;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(block));
  return mapped;
}

}  // namespace spanattn::ptx

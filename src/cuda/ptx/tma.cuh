// The tensor memory accelerator's copies of boxes of five-dimensional tensors (sm90).
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace spanattn::ptx {

// Innermost first.
struct Coordinates {
  int x0, x1, x2, x3, x4;
};

#define SPANATTN_COORDINATES(at) "r"((at).x0), "r"((at).x1), "r"((at).x2), "r"((at).x3), "r"((at).x4)

SPANATTN_DEVICE void tma_load(const CUtensorMap& map, Coordinates at, uint32_t to, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], [%5, {%0, %1, %2, %3, %4}], "
      "[%7];" ::SPANATTN_COORDINATES(at),
      "l"(&map), "r"(to), "r"(landed.address())
      : "memory");
}

// L2 gives these lines up before any others.
SPANATTN_DEVICE void tma_load_once(const CUtensorMap& map, Coordinates at, uint32_t to, Barrier& landed) {
  asm volatile(
      "{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;"
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%6], [%5, {%0, %1, %2, %3, %4}], [%7], p; }" ::SPANATTN_COORDINATES(at),
      "l"(&map), "r"(to), "r"(landed.address())
      : "memory");
}

// To the same address and barrier in each block whose bit is set.
SPANATTN_DEVICE void tma_multicast(const CUtensorMap& map, Coordinates at, uint32_t to, Barrier& landed,
                                   uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%6], [%5, {%0, %1, %2, %3, %4}], [%7], %8;" ::SPANATTN_COORDINATES(at),
      "l"(&map), "r"(to), "r"(landed.address()), "h"(blocks)
      : "memory");
}

SPANATTN_DEVICE void tma_prefetch(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%5, {%0, %1, %2, %3, %4}];" ::SPANATTN_COORDINATES(at),
               "l"(&map)
               : "memory");
}

SPANATTN_DEVICE void tma_store(const CUtensorMap& map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%5, {%0, %1, %2, %3, %4}], [%6];" ::SPANATTN_COORDINATES(
          at),
      "l"(&map), "r"(from)
      : "memory");
}

#undef SPANATTN_COORDINATES

// Contiguous bytes, to the same address and barrier in each of a cluster's blocks.
template <int kBlocks = 1>
SPANATTN_DEVICE void bulk_load(const void* from, uint32_t to, uint32_t bytes, Barrier& landed) {
  if constexpr (kBlocks == 1) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(landed.address())
                 : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(to),
        "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(landed.address()), "h"(uint16_t{(1 << kBlocks) - 1})
        : "memory");
  }
}

// Contiguous bytes, to L2.
SPANATTN_DEVICE void bulk_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// Adds contiguous floats atomically. It is committed and awaited as a store.
SPANATTN_DEVICE void bulk_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(__cvta_generic_to_global(to)),
      "r"(from), "r"(bytes)
      : "memory");
}

SPANATTN_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

SPANATTN_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's committed stores have read their shared memory.
SPANATTN_DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Until they have also written.
SPANATTN_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
SPANATTN_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders the writes to global memory that this thread has seen before the copies that follow.
SPANATTN_DEVICE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace spanattn::ptx

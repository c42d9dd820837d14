// The device's teams for the planner's functions; SoloTeam in plan/host_device.hpp is the host's.
#pragma once

#include "cuda/ptx/basic.cuh"
#include "cuda/tile/layout.hpp"
#include "plan/host_device.hpp"

namespace spanattn::cuda {

inline constexpr uint32_t kAllLanes = ~0U;

struct WarpTeam {
  SPANATTN_DEVICE static int member() { return static_cast<int>(threadIdx.x % kWarpSize); }
  SPANATTN_DEVICE static int size() { return kWarpSize; }
  SPANATTN_DEVICE static uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
  SPANATTN_DEVICE static bool any(bool vote) { return __any_sync(kAllLanes, vote) != 0; }
  SPANATTN_DEVICE static uint32_t or_all(uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }
  SPANATTN_DEVICE static int min_all(int value) { return __reduce_min_sync(kAllLanes, value); }
  SPANATTN_DEVICE static int max_all(int value) { return __reduce_max_sync(kAllLanes, value); }
  template <class T>
  SPANATTN_DEVICE static T broadcast(T value, int from) {
    return __shfl_sync(kAllLanes, value, from);
  }
  SPANATTN_DEVICE static uint64_t exclusive_sum(uint64_t value, uint64_t& carry) {
    uint64_t sum = value;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t lower = __shfl_up_sync(kAllLanes, sum, distance);
      if (member() >= distance) sum += lower;
    }
    const uint64_t before = carry;
    carry += broadcast(sum, kWarpSize - 1);
    return before + sum - value;
  }
  // Tells the compiler that all lanes hold the same, so that it can use uniform registers and branches.
  template <class T>
  SPANATTN_DEVICE static T uniform(T value) {
    return static_cast<T>(broadcast(static_cast<int>(value), 0));
  }
};

}  // namespace spanattn::cuda

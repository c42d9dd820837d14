// Where several tickets share a key head's query heads, they add to its dK and dV in the order of those heads, so that
// the sums repeat. Each waits only for an earlier ticket, which has begun.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/teams.cuh"

namespace spanattn::cuda {

// One ticket's part in that, for a whole warp. All of the block's `warps` that hold dK or dV must take it.
class RelayLeg {
 public:
  SPANATTN_DEVICE RelayLeg(const BackwardParams& params, const plan::WorkItem& item) : params_(params), item_(item) {}

  // Returns whether there are sums to add to.
  SPANATTN_DEVICE bool await_turn(int warps) const {
    if (params_.relay_counts == nullptr) return params_.dq.accumulates;
    const int first_head = key_head() * params_.schedule.heads_per_key_head.value();
    const int earlier_legs = WarpTeam::uniform(params_.ticket_heads.divide(item_.head - first_head));
    if (earlier_legs > 0) ptx::await_count(count(), earlier_legs * warps);
    return params_.dq.accumulates || earlier_legs > 0;
  }

  SPANATTN_DEVICE void pass_turn() const {
    if (params_.relay_counts == nullptr) return;
    __syncwarp();
    if (ptx::lane_afresh() == 0) ptx::count_release(count());
  }

 private:
  SPANATTN_DEVICE int key_head() const { return params_.schedule.key_head(item_.head); }
  SPANATTN_DEVICE int* count() const { return params_.relay_counts + (item_.row * params_.k.heads + key_head()); }

  const BackwardParams& params_;
  const plan::WorkItem& item_;
};

}  // namespace spanattn::cuda

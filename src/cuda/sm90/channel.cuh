#pragma once

#include "cuda/common/teams.cuh"
#include "cuda/ptx/barrier.cuh"

namespace spanattn::sm90 {

// A ring of slots from writers to readers in kBlocks blocks. Both sides count the values from 0 over the whole
// kernel, and name a value by that count.
template <int kSlots, int kBlocks = 1>
struct Channel {
  ptx::Barrier filled[kSlots];
  ptx::Barrier emptied[kSlots];

  SPANATTN_DEVICE void init(int reading_warps_per_block, int writers = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(writers);
      emptied[slot].init(reading_warps_per_block * kBlocks);
    }
  }

  SPANATTN_DEVICE static uint32_t slot(uint32_t count) { return count % kSlots; }
  SPANATTN_DEVICE static uint32_t parity(uint32_t count) { return count / kSlots % 2; }

  // The writer's side. A new barrier counts as having ended a phase, so the first round passes at once.
  SPANATTN_DEVICE void await_room(uint32_t count) const { emptied[slot(count)].wait(parity(count) ^ 1); }

  SPANATTN_DEVICE bool has_room(uint32_t count) const { return emptied[slot(count)].has_ended(parity(count) ^ 1); }

  SPANATTN_DEVICE void await(uint32_t count) const { filled[slot(count)].wait(parity(count)); }
  SPANATTN_DEVICE bool is_filled(uint32_t count) const { return filled[slot(count)].has_ended(parity(count)); }

  // By a whole warp. Every block's writer hears it, since each writes into all blocks.
  SPANATTN_DEVICE void release(uint32_t count, bool condition = true, int lane = cuda::WarpTeam::rank()) {
    if constexpr (kBlocks == 1) {
      emptied[slot(count)].arrive_if(condition && lane == 0);
    } else {
      emptied[slot(count)].arrive_at_if(lane % kBlocks, condition && lane < kBlocks);
    }
  }
};

}  // namespace spanattn::sm90

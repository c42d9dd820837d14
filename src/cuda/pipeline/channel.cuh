#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/teams.cuh"

namespace spanattn::sm90 {

// A ring of stages from writers to readers in kBlocks blocks. Both sides count the values from 0 over the whole
// kernel, and name a value by that count.
template <int kStages, int kBlocks = 1>
struct Channel {
  ptx::Barrier filled[kStages];
  ptx::Barrier emptied[kStages];

  // `own_readers` are single threads, each of which reads only its own block's stages.
  SPANATTN_DEVICE void init(int reading_warps_per_block, int writers = 1, int own_readers = 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(writers);
      emptied[stage].init(reading_warps_per_block * kBlocks + own_readers);
    }
  }

  SPANATTN_DEVICE static uint32_t stage(uint32_t count) { return count % kStages; }
  SPANATTN_DEVICE static uint32_t parity(uint32_t count) { return count / kStages % 2; }

  // The writer's side. A new barrier counts as having ended a phase, so the first round passes at once.
  SPANATTN_DEVICE void await_room(uint32_t count) const { emptied[stage(count)].wait(parity(count) ^ 1); }

  SPANATTN_DEVICE bool has_room(uint32_t count) const { return emptied[stage(count)].has_ended(parity(count) ^ 1); }

  SPANATTN_DEVICE void await(uint32_t count) const { filled[stage(count)].wait(parity(count)); }
  SPANATTN_DEVICE bool is_filled(uint32_t count) const { return filled[stage(count)].has_ended(parity(count)); }

  SPANATTN_DEVICE void release_own(uint32_t count) { emptied[stage(count)].arrive_if(true); }

  // By a whole warp. Every block's writer hears it, since each writes into all blocks.
  SPANATTN_DEVICE void release(uint32_t count, bool condition = true, int lane = cuda::WarpTeam::member()) {
    if constexpr (kBlocks == 1) {
      emptied[stage(count)].arrive_if(condition && lane == 0);
    } else {
      emptied[stage(count)].arrive_at_if(lane % kBlocks, condition && lane < kBlocks);
    }
  }
};

}  // namespace spanattn::sm90

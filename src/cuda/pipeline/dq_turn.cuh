// Makes the jobs of one sequence and head add to dQ in the order of their tickets. Each walks its queries upwards, and
// keeps a mark below which it has added all. It adds only below the marks of the earlier jobs, which have all begun, so
// none waits for ever.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/teams.cuh"

namespace spanattn::cuda {

// For a whole warp.
class DqTurn {
 public:
  // A job has `marks` marks, each for its own part of every tile.
  SPANATTN_DEVICE DqTurn(const BackwardParams& params, const plan::WorkItem& item, int mark, int marks)
      : mark_(params.dq_marks + (int64_t{item.head} * marks + mark) * params.schedule.plan.max_rows + item.row),
        // Under a band, the job before has waited for all that matter.
        earlier_jobs_(WarpTeam::uniform(params.schedule.pattern.empty() ? lesser(item.ordinal, 1) : item.ordinal)) {}

  // Until the earlier jobs have added the tile that starts at `query`, or passed it by.
  SPANATTN_DEVICE void await(int query) const {
#pragma unroll 1
    for (int skipped = 0; skipped < earlier_jobs_;) {
      const int distance = skipped + WarpTeam::member();
      if (!WarpTeam::any(distance < earlier_jobs_ && ptx::load_acquire(mark_ - 1 - distance) <= query))
        skipped += kWarpSize;
    }
  }

  // Even a copy that is complete can be overtaken on its way to memory, but for the release's fence.
  SPANATTN_DEVICE void move_mark(int query) const {
    __syncwarp();
    if (WarpTeam::member() == 0) ptx::store_release(mark_, query);
  }

 private:
  int* mark_;
  int earlier_jobs_;
};

}  // namespace spanattn::cuda

// The work on a group of queries before and after its tickets. Consumer warps do it between two tickets, while other
// blocks keep the tensor cores busy. Each warp claims one stretch after another, so that any number of them can help.
#pragma once

#include "cuda/kernels/sm90_backward/shared.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/query_stretch.cuh"

namespace spanattn::sm90 {

template <class T>
class Chores {
 public:
  SPANATTN_DEVICE explicit Chores(const BackwardParams& params) : params_(params) {}

  // By a whole warp.
  SPANATTN_DEVICE void run(const BackwardJob& job) const {
    const uint32_t duties = WarpTeam::uniform(job.duties);
#pragma unroll 1
    for (uint32_t left = duties & (job.kPreparesOwn | job.kPreparesLater); left != 0; left &= left - 1)
      prepare(params_.list.groups[(left & job.kPreparesOwn) != 0 ? job.own_group : job.later_group]);
    if ((duties & job.kRoundsEarlier) == 0) return;
    QueryGroup& group = params_.list.groups[job.earlier_group];
    claim_all(
        group, group.to_round, [&](const Stretch& stretch) { stretch.template prefetch<T::kDqLayout>(params_.dq); },
        [&](const Stretch& stretch) { stretch.template round<T::kDqLayout>(params_.dq, ~0U); });
  }

 private:
  using Stretch = cuda::QueryStretch<T::kElement>;

  SPANATTN_DEVICE void prepare(QueryGroup& group) const {
    const int count = claim_all(
        group, group.to_prepare, [&](const Stretch& stretch) { stretch.prefetch(params_.sources); },
        [&](const Stretch& stretch) { stretch.prepare(params_.sources, T::kDqLayout); });
    if (count == 0) return;
    ptx::fence_async_global();  // the copy engine will add to the zeros
    __syncwarp();
    if (ptx::lane_afresh() == 0) ptx::add_release(&group.unprepared, -count);
  }

  // While one stretch is worked on, the next is fetched and the one after it is claimed. Returns their number.
  template <class Fetch, class Work>
  SPANATTN_DEVICE int claim_all(const QueryGroup& group, int& unclaimed, const Fetch& fetch, const Work& work) const {
    const auto claim = [&] { return ptx::lane_afresh() == 0 ? atomicSub(&unclaimed, 1) : 0; };
    int claimed = claim();
    const int batch = group.batch;
    const int first_head = group.first_head;
    const Interval queries = group.queries;
    const auto stretch_of = [&](int left) {
      const int passed = params_.ticket_heads.divide(left - 1);
      const int first_query = ((queries.end - 1) / kWarpRows - passed) * kWarpRows;
      return Stretch(params_.rows, batch, first_head + left - 1 - passed * params_.schedule.order.heads_per_ticket,
                     first_query, cuda::RowStates::members(queries, first_query));
    };
    int count = 0;
    int current = 0;
#pragma unroll 1
    do {
      const int next = WarpTeam::uniform(claimed);
      if (next > 0) {
        claimed = claim();
        fetch(stretch_of(next));
      }
      if (current > 0) {
        work(stretch_of(current));
        ++count;
      }
      current = next;
    } while (current > 0);
    return count;
  }

  const BackwardParams& params_;
};

}  // namespace spanattn::sm90

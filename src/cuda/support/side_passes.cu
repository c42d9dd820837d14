#include "cuda/support/side_passes.hpp"

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "core/dtypes.hpp"
#include "cuda/host/grid.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/pipeline/side_passes.cuh"
#include "cuda/tile/query_stretch.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kCountingThreads = 1024;
// The most whose registers fit a multiprocessor without spilling.
constexpr int kPassThreads = 896;
constexpr int kFinishingThreads = 128;

// Shares are numbered unit by unit, in the order in which the tickets reach them.
class Share {
 public:
  SPANATTN_DEVICE static int count(const BackwardParams& params) {
    return params.side.first_shares[plan::count_segments(params.schedule.plan)] * params.q.heads;
  }

  SPANATTN_DEVICE Share(const BackwardParams& params, int number) : params_(params) {
    const plan::Plan& plan = params.schedule.plan;
    const int segment = first_that(plan::count_segments(plan) - 1,
                                   [&](int n) { return params.side.first_shares[n + 1] * params.q.heads > number; });
    const plan::Sequence sequence = plan::sequence_at(plan, segment);
    const int heads = params.schedule.order.heads_per_ticket;
    const int in_sequence = number - params.side.first_shares[segment] * params.q.heads;
    const int unit = in_sequence / (count_shares(sequence) * heads);
    const int in_unit = in_sequence % (count_shares(sequence) * heads);
    tickets_ = ceil_div(sequence.queries.size(), plan.tile.queries);
    first_row_ = plan.batch.is_uniform() ? segment * tickets_ : plan::first_row_at(plan, segment);
    batch_ = sequence.batch;
    head_ = unit * heads + in_unit % heads;
    queries_ = sequence.keys.slice(in_unit / heads * SidePasses::kShareQueries, SidePasses::kShareQueries);
  }

  SPANATTN_DEVICE Unit unit() const { return {params_, first_row_, head_}; }
  SPANATTN_DEVICE void await_finished() const { unit().await_finished(tickets_ * params_.side.adders); }
  SPANATTN_DEVICE void note_written() const { cuda::note_written(params_.rows, batch_, head_, queries_); }

  // Calls `visit(stretch)`. Its lines must not push the main kernel's out of L2.
  template <ptx::Element kElement, class Visit>
  SPANATTN_DEVICE void for_each_stretch(const Visit& visit) const {
#pragma unroll 1
    for (int first = queries_.begin; first < queries_.end; first += kWarpRows)
      visit(QueryStretch<kElement, /*kStreams=*/true>(params_.rows, batch_, head_, first,
                                                      stretch_members(queries_, first)));
  }

 private:
  const BackwardParams& params_;
  int tickets_ = 0;  // of the unit
  int first_row_ = 0;
  int batch_ = 0;
  int head_ = 0;
  plan::Interval queries_;
};

SPANATTN_DEVICE void number_shares(const BackwardParams& params) {
  using Scan = cub::BlockScan<int, kCountingThreads>;
  __shared__ Scan::TempStorage storage;
  const plan::Plan& plan = params.schedule.plan;
  const int segments = plan::count_segments(plan);
  int earlier = 0;
  for (int first = 0; first <= segments; first += kCountingThreads) {
    const int s = first + static_cast<int>(threadIdx.x);
    const bool has_tickets =
        s < segments && (plan.batch.is_uniform() || plan::first_row_at(plan, s + 1) > plan::first_row_at(plan, s));
    int before = 0;
    int all = 0;
    Scan(storage).ExclusiveSum(has_tickets ? count_shares(plan::sequence_at(plan, s)) : 0, before, all);
    if (s <= segments) params.side.first_shares[s] = earlier + before;
    earlier += all;
    __syncthreads();
  }
}

// In the block's first thread. A job's start and end count as one.
SPANATTN_DEVICE float count_steps(const Schedule& schedule) {
  using Reduce = cub::BlockReduce<float, kCountingThreads>;
  __shared__ Reduce::TempStorage storage;
  const int jobs = schedule.order.count_tickets(schedule.plan) * schedule.order.jobs_per_ticket();
  float steps = 0;
  for (auto job = static_cast<int>(threadIdx.x); job < jobs; job += kCountingThreads)
    steps += static_cast<float>(schedule.jobs[job].item.tile_count * schedule.order.heads_per_job() + 1);
  return Reduce(storage).Sum(steps);
}

// One block. Only the device knows how much work the mask leaves to the main kernel.
__global__ void __launch_bounds__(kCountingThreads)
    count_side_work(const __grid_constant__ BackwardParams params, int main_blocks) {
  const int tickets = params.schedule.order.count_tickets(params.schedule.plan);
  for (auto unit = static_cast<int>(threadIdx.x); unit < tickets; unit += kCountingThreads)
    params.side.units[unit] = {};
  number_shares(params);
  const float steps = count_steps(params.schedule);
  if (threadIdx.x != 0) return;
  const float wanted = params.side.finishing_steps / steps * static_cast<float>(main_blocks);
  const auto finishing = static_cast<uint32_t>(fminf(wanted, static_cast<float>(params.side.processors)));
  *params.side.counts = {.working_blocks = main_blocks - finishing};
}

// It waits for nothing, and all its blocks have started before the main kernel does.
template <ptx::Element kElement>
__global__ void __launch_bounds__(kPassThreads, 1) prepare_shares(const __grid_constant__ BackwardParams params) {
  ptx::let_next_kernel_start();
  // From a counter, since multiprocessors differ in the bandwidth that their neighbours leave them.
  const auto take = [&] { return WarpTeam::member() == 0 ? atomicAdd(&params.side.counts->taken_shares, 1) : 0; };
  const int shares = Share::count(params);
#pragma unroll 1
  for (int number = WarpTeam::uniform(take()); number < shares; number = WarpTeam::uniform(number)) {
    const Share share(params, number);
    share.for_each_stretch<kElement>([&](const auto& stretch) { stretch.prepare(params.sources); });
    __syncwarp();
    number = take();
    if (WarpTeam::member() == 0) share.unit().note_prepared();
  }
}

// It starts once all the main kernel's blocks have, so it keeps none of them waiting.
template <ptx::Element kElement>
__global__ void __launch_bounds__(kFinishingThreads, kPassThreads / kFinishingThreads)
    finish_shares(const __grid_constant__ BackwardParams params) {
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();  // so that this kernel's end implies that one's
  const int number =
      WarpTeam::uniform(static_cast<int>(blockIdx.x * (kFinishingThreads / kWarpSize) + threadIdx.x / kWarpSize));
  if (number >= Share::count(params)) return;
  const Share share(params, number);
  if (params.rows.written != nullptr) share.note_written();
  if (WarpTeam::member() == 0) share.await_finished();
  __syncwarp();
  share.for_each_stretch<kElement>(
      [&](const auto& stretch) { stretch.template round<DqLayout::kSlabs, /*kMayAccumulate=*/false>(params.dq); });
}

using Pass = void (*)(BackwardParams);

const void* of_dtype(const Problem& problem, Pass of_bfloat16, Pass of_float16) {
  return reinterpret_cast<const void*>(
      for_dtype<Pass>(problem.q.dtype, {{SPANATTN_BFLOAT16, of_bfloat16}, {SPANATTN_FLOAT16, of_float16}}));
}

}  // namespace

void prepare_beside(const Problem& problem, const BackwardParams& params, int main_blocks) {
  using enum ptx::Element;
  count_side_work<<<1, kCountingThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(params, main_blocks);
  check(cudaGetLastError(), "launching a pass over the queries");
  const Grid grid{.problem = problem,
                  .function = of_dtype(problem, prepare_shares<kBfloat16>, prepare_shares<kFloat16>),
                  .clusters = params.side.processors,
                  .threads = kPassThreads};
  grid.launch(&params);
}

void finish_beside(const Problem& problem, const BackwardParams& params) {
  using enum ptx::Element;
  const plan::Batch& batch = params.schedule.plan.batch;
  const int64_t most_shares =
      int64_t{batch.rows} * (batch.keys / SidePasses::kShareQueries + batch.sequences_a_row()) * problem.q.heads;
  const Grid grid{.problem = problem,
                  .function = of_dtype(problem, finish_shares<kBfloat16>, finish_shares<kFloat16>),
                  .clusters = static_cast<int>(ceil_div<int64_t>(most_shares, kFinishingThreads / kWarpSize)),
                  .threads = kFinishingThreads,
                  .starts_early = true};
  grid.launch(&params);
}

}  // namespace spanattn::cuda

#include "cuda/support/backward_rows.hpp"

#include <cub/block/block_reduce.cuh>

#include <cmath>

#include "core/dtypes.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/tile/query_stretch.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSinkThreads = 1024;

// Calls `visit(stretch)` for the warp's stretches that have work left. Most may have none, so each lane
// looks at one, and they lie far apart, so that the work that is left is spread evenly.
template <ptx::Element kElement, class Visit>
SPANATTN_DEVICE void for_own_stretches(const QueryRows& rows, const Visit& visit) {
  const int64_t warps = int64_t{gridDim.x} * (kThreads / kWarpSize);
  const int64_t own = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize + WarpTeam::member() * warps;
  const bool exists = own < rows.count_stretches();
  const uint32_t written = exists && rows.written != nullptr ? rows.written[own] : 0;
  const auto passed = static_cast<int>(exists ? own / rows.heads : 0);
  const auto head = static_cast<int>(own - int64_t{passed} * rows.heads);
  const int batch = passed / ceil_div(rows.queries, kWarpRows);
  const int first_query = passed % ceil_div(rows.queries, kWarpRows) * kWarpRows;
  const uint32_t members = exists ? stretch_members({0, rows.queries}, first_query) & ~written : 0;
#pragma unroll 1
  for (uint32_t lanes = WarpTeam::ballot(members != 0); lanes != 0; lanes &= lanes - 1) {
    const auto of_lane = [&](auto value) { return WarpTeam::broadcast(value, lowest_bit(lanes)); };
    visit(QueryStretch<kElement>(rows, of_lane(batch), of_lane(head), of_lane(first_query), of_lane(members)));
  }
}

template <ptx::Element kElement>
__global__ void __launch_bounds__(kThreads)
    write_statistics(const __grid_constant__ QueryRows rows, const __grid_constant__ RowSources from) {
  for_own_stretches<kElement>(rows, [&](const auto& stretch) { stretch.prepare(from); });
}

template <ptx::Element kElement>
__global__ void __launch_bounds__(kThreads, 4)
    write_dq(const __grid_constant__ QueryRows rows, const __grid_constant__ DqTarget to) {
  for_own_stretches<kElement>(rows, [&](const auto& stretch) {
    using enum DqLayout;
    if (rows.layout == kSlabs) stretch.template round<kSlabs>(to);
    if (rows.layout == kSixteens) stretch.template round<kSixteens>(to);
    if (rows.layout == kFours) stretch.template round<kFours>(to);
  });
}

// A block a sink. Its probability in each row is exp(sink - lse), and its value, and so its dP, is zero.
__global__ void sum_dsinks(HeadTable sinks, TokenTensor lse, QueryRows rows, float unit, float* dsinks,
                           bool accumulates) {
  const auto head = static_cast<int>(blockIdx.x % rows.heads);
  const float sink = sinks.at(static_cast<int>(blockIdx.x / rows.heads), head);
  float sum = 0;
  const auto tokens = static_cast<uint32_t>(lse.batch * lse.tokens);
  for (uint32_t token = threadIdx.x; token < tokens; token += kSinkThreads) {
    const auto batch = static_cast<int>(token / rows.queries);
    const auto query = static_cast<int>(token % rows.queries);
    const RowStatistics row = rows.statistics[rows.index(batch, head, query)];
    const float total = static_cast<const float*>(lse.data)[lse.offset(batch, query, head)];
    if (row.offset != INFINITY) sum -= expf(sink - total) * row.delta;
  }
  using Reduce = cub::BlockReduce<float, kSinkThreads>;
  __shared__ Reduce::TempStorage storage;
  sum = Reduce(storage).Sum(sum) / unit;
  if (threadIdx.x == 0) dsinks[blockIdx.x] = accumulates ? dsinks[blockIdx.x] + sum : sum;
}

template <class Tensors>
void launch_over_rows(void (*of_bfloat16)(QueryRows, Tensors), void (*of_float16)(QueryRows, Tensors),
                      const Problem& problem, const QueryRows& rows, const Tensors& tensors) {
  constexpr int kEnoughWarps = 8192;  // to fill any GPU
  const int64_t stretches = rows.count_stretches();
  if (stretches == 0) return;
  const int stretches_a_warp = rows.written == nullptr ? 1 : clamp_to(stretches / kEnoughWarps, 1, kWarpSize);
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(stretches, stretches_a_warp * kThreads / kWarpSize));
  const auto kernel = for_dtype<decltype(of_float16)>(
      problem.q.dtype, {{SPANATTN_BFLOAT16, of_bfloat16}, {SPANATTN_FLOAT16, of_float16}});
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(rows, tensors);
  check(cudaGetLastError(), "launching a pass over the queries");
}

}  // namespace

void prepare_rows(const Problem& problem, const RowSources& from, const QueryRows& rows) {
  using enum ptx::Element;
  launch_over_rows(write_statistics<kBfloat16>, write_statistics<kFloat16>, problem, rows, from);
}

void finish_dq(const Problem& problem, const QueryRows& rows, const DqTarget& to) {
  using enum ptx::Element;
  launch_over_rows(write_dq<kBfloat16>, write_dq<kFloat16>, problem, rows, to);
}

void write_dsinks(const Problem& problem, const QueryRows& rows) {
  const HeadTable& sinks = problem.options.sinks;
  const auto blocks = static_cast<unsigned>(int64_t{sinks.rows} * rows.heads);
  if (problem.dsinks == nullptr || blocks == 0) return;
  sum_dsinks<<<blocks, kSinkThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(
      sinks, problem.lse, rows, probability_unit(problem.q.dtype), problem.dsinks, problem.accumulates);
  check(cudaGetLastError(), "launching the sum of the sinks' gradients");
}

}  // namespace spanattn::cuda

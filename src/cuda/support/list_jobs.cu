#include "cuda/support/list_jobs.hpp"

#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void write_jobs(BackwardJob* jobs, plan::WorkOrder order, const __grid_constant__ plan::Plan plan,
                           plan::LastWave::Cut cut) {
  const auto index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int ticket = index / order.heads_per_ticket;
  if (ticket >= (cut.pieces > 1 ? cut.tickets : order.count_tickets(plan))) return;
  jobs[index] = {plan::LastWave::item(order, plan, cut, ticket, index % order.heads_per_ticket)};
}

}  // namespace

void list_jobs(const BackwardParams& params, const Schedule& schedule, int64_t most_tickets, const Problem& problem) {
  const auto blocks = ceil_div<int64_t>(most_tickets * schedule.order.heads_per_ticket, kThreads);
  write_jobs<<<static_cast<unsigned>(blocks), kThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(
      params.jobs, schedule.order, schedule.plan, params.cut);
  check(cudaGetLastError(), "launching the list of jobs");
}

}  // namespace spanattn::cuda

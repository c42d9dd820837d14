#include "cuda/support/list_jobs.hpp"

#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void write_jobs(const __grid_constant__ Schedule schedule, int jobs_a_ticket) {
  const auto index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (index == 0 && schedule.taken_tickets != nullptr) *schedule.taken_tickets = 0;
  const plan::LastWave::Cut cut = schedule.last_wave.cut(schedule.order.count_tickets(schedule.plan));
  const int ticket = index / jobs_a_ticket;
  if (ticket >= cut.tickets) return;
  const plan::WorkOrder order = schedule.order.around(schedule.plan, ticket);
  schedule.jobs[index] = {plan::LastWave::item(order, schedule.plan, cut, ticket, index % jobs_a_ticket)};
}

}  // namespace

void list_jobs(const Schedule& schedule, int64_t most_jobs, const Problem& problem) {
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(most_jobs, kThreads));
  write_jobs<<<blocks, kThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(
      schedule, problem.is_backward ? schedule.order.jobs_per_ticket() : 1);
  check(cudaGetLastError(), "launching the list of jobs");
}

}  // namespace spanattn::cuda

#include "cuda/support/list_jobs.hpp"

#include "cuda/host/runtime.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;

struct ListParams {
  JobList list;
  plan::WorkOrder order;
  plan::Plan plan;
  plan::LastWave::Cut cut;
  int adders;
  int lead;  // in tickets, by which preparing runs ahead
  int tail;  // the last tickets, which leave rounding to a kernel that has the whole GPU
};

__global__ void write_jobs(const __grid_constant__ ListParams params) {
  const plan::WorkOrder& order = params.order;
  const plan::LastWave::Cut cut = params.cut;
  const int tickets = cut.pieces > 1 ? cut.tickets : order.count_tickets(params.plan);
  const auto index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int ticket = index / order.heads_per_ticket;
  const int member = index % order.heads_per_ticket;
  if (ticket >= tickets) return;
  const auto item_of = [&](int any) { return order.item(params.plan, plan::LastWave::uncut(cut, any), member); };
  const auto group_of = [&](const plan::WorkItem& item) {
    return (item.row - item.ordinal) * order.heads + item.head / order.heads_per_ticket;
  };

  BackwardJob job{item_of(ticket)};
  job.own_group = group_of(job.item);
  plan::LastWave::narrow(job.item, cut, ticket);
  // A group with a ticket that was cut is never complete.
  if (member == order.heads_per_ticket - 1 && ticket < cut.whole_tickets) job.duties |= BackwardJob::kEndsTicket;
  if (member == 0) {
    job.later_group = group_of(item_of(lesser(ticket + params.lead, tickets - 1)));
    if (ticket < tickets - params.tail) job.duties |= BackwardJob::kRoundsEarlier;  // if the loader finds it due
  }
  params.list.jobs[index] = job;
  if (member > 0 || job.item.ordinal > 0) return;

  // The plan is transposed.
  const plan::Interval queries = job.item.sequence.keys;
  const int stretches =
      queries.empty() ? 0 : (ceil_div(queries.end, kWarpRows) - queries.begin / kWarpRows) * order.heads_per_ticket;
  params.list.groups[job.own_group] = {
      .batch = job.item.sequence.batch,
      .first_head = job.item.head,
      .queries = queries,
      .to_prepare = stretches,
      .unprepared = stretches,
      .adders = params.adders * ceil_div(job.item.sequence.queries.size(), params.plan.tile.queries),
      .to_round = stretches};
}

}  // namespace

void list_jobs(const BackwardParams& params, const route::WorkSharing& sharing, int adders, const Problem& problem) {
  const Schedule& schedule = params.schedule;
  const int64_t jobs = sharing.listed_tickets * schedule.order.heads_per_ticket;
  write_jobs<<<static_cast<unsigned>(ceil_div<int64_t>(jobs, kThreads)), kThreads, 0,
               static_cast<cudaStream_t>(problem.stream)>>>({.list = params.list,
                                                             .order = schedule.order,
                                                             .plan = schedule.plan,
                                                             .cut = params.cut,
                                                             .adders = adders,
                                                             .lead = sharing.clusters / 2,
                                                             .tail = 2 * sharing.clusters});
  check(cudaGetLastError(), "launching the list of jobs");
}

}  // namespace spanattn::cuda

#include "cuda/support/audit.hpp"

#include "cuda/host/fault_records.hpp"
#include "cuda/host/grid.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/tile/teams.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kValuesAThread = 4;
constexpr int kMostBlocks = 128;

struct AuditParams {
  Audit audit;
  AuditedResults results;
  FaultRecord* record;
};

// It reads while the pass's last kernel runs, which has itself waited for whatever wrote the values.
__global__ void __launch_bounds__(kThreads) audit_values(const __grid_constant__ AuditParams params) {
  const auto thread = static_cast<int>(threadIdx.x);
  const bool is_suspect =
      params.audit.is_suspect(static_cast<int>(blockIdx.x) * kThreads + thread, static_cast<int>(gridDim.x) * kThreads);
  // Even with nothing to write, since the next kernel waits for this one alone.
  ptx::await_previous_kernel();
  if (__syncthreads_or(is_suspect ? 1 : 0) != 0) params.audit.report(*params.record, params.results, thread, kThreads);
}

struct ListAuditParams {
  Listing listing;
  int rows;
  int queries;
  AuditedResults results;
  FaultRecord* record;
};

// A warp a query.
__global__ void __launch_bounds__(kThreads) audit_entries(const __grid_constant__ ListAuditParams params) {
  const Listing& listing = params.listing;
  const int lane = WarpTeam::member();
  const int64_t list = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  const auto row = static_cast<int>(list / params.queries);
  const auto query = static_cast<int>(list % params.queries);
  const auto for_own_entries = [&](const auto& visit) {
    for (int head = 0; head < listing.heads && row < params.rows; ++head) {
#pragma unroll 8
      for (int n = lane; n < listing.length; n += kWarpSize) visit(listing.fault_at(row, query, head, n));
    }
  };
  bool is_suspect = false;
  for_own_entries([&](const Fault& fault) { is_suspect |= static_cast<bool>(fault); });
  ptx::await_previous_kernel();
  if (!WarpTeam::any(is_suspect)) return;
  Fault first;
  for_own_entries([&](const Fault& fault) { first = first | fault; });
  if (lane == lowest_bit(WarpTeam::ballot(is_suspect))) params.record->keep_first(first);
  params.results.spoil({.rows = {row, row + 1}, .queries = {query, query + 1}}, lane, kWarpSize);
}

}  // namespace

void audit_lists(const AuditedResults& results, const Problem& problem) {
  if (problem.q.vectors() == 0) return;
  const DeviceScope scope(problem.device.index);
  const TokenTensor& q = problem.q;
  const ListAuditParams params{problem.listing, q.batch, q.tokens, results, fault_record(problem.device.index)};
  const Grid grid{.problem = problem,
                  .function = reinterpret_cast<const void*>(audit_entries),
                  .clusters = ceil_div(q.batch * q.tokens, kThreads / kWarpSize),
                  .threads = kThreads,
                  .starts_early = true};
  grid.launch(&params);
}

void audit_on_device(const Audit& audit, const AuditedResults& results, const Problem& problem) {
  const DeviceScope scope(problem.device.index);
  const AuditParams params{audit, results, fault_record(problem.device.index)};
  // A pass without queries may have launched nothing.
  const Grid grid{.problem = problem,
                  .function = reinterpret_cast<const void*>(audit_values),
                  .clusters = clamp_to(ceil_div<int64_t>(audit.size(), kThreads * kValuesAThread), 1, kMostBlocks),
                  .threads = kThreads,
                  .starts_early = problem.q.vectors() > 0};
  grid.launch(&params);
}

}  // namespace spanattn::cuda

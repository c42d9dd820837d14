#include "cuda/support/audit.hpp"

#include "cuda/host/fault_records.hpp"
#include "cuda/host/grid.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/ptx/basic.cuh"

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

}  // namespace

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

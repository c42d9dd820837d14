#include "cuda/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

void allow_shared_memory(const KernelImage& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, bool> is_allowed;
  const std::scoped_lock lock(mutex);
  bool& allowed = is_allowed[{kernel.function, device}];
  if (allowed) return;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
        "loading the attention kernel");
  allowed = true;
}

// The two must share a plan, and the sums of dQ.
const KernelImage* choose_lean(const Problem& problem, KernelChoice choice, const KernelImage* general) {
  const KernelImage& lean = choose_kernel(problem, choice, false);
  return general == nullptr || (general->tile == lean.tile && general->dq_layout == lean.dq_layout) ? &lean : nullptr;
}

}  // namespace

const KernelImage& choose_kernel(const Problem& problem, KernelChoice choice, bool is_general) {
  const auto misfit = [&](const KernelImage& kernel) {
    const bool holds = kernel.dtype == problem.q.dtype && kernel.is_general == is_general &&
                       kernel.head_size >= problem.q.size && kernel.value_size >= problem.v.size;
    return std::array{holds ? 0 : 1, kernel.head_size, kernel.purpose == choice.purpose ? 0 : 1,
                      kernel.purpose == Purpose::kAny ? 0 : 1};
  };
  const auto best = std::ranges::min_element(choice.kernels, {}, misfit);
  if (best == choice.kernels.end() || misfit(*best)[0] != 0)
    throw Failure(SPANATTN_UNSUPPORTED, "SPANATTN_KERNEL_FILTER left this call's kernel out of the build");
  return *best;
}

void launch_kernel(const KernelImage& kernel, int clusters, void* params, const Problem& problem) {
  auto* stream = static_cast<cudaStream_t>(problem.stream);
  allow_shared_memory(kernel, problem.device.index);
  const bool starts_early =
      kernel.starts_early && device_attribute(cudaDevAttrComputeCapabilityMajor, problem.device.index) == 9;
  const auto blocks = static_cast<unsigned>(kernel.blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters * blocks),
                                 .blockDim = dim3(kernel.threads),
                                 .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                 .stream = stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1     ? 2U
                                             : starts_early ? 1U
                                                            : 0U};
  check(cudaLaunchKernelExC(&shape, kernel.function, &params), "launching the attention kernel");
}

Launches::Launches(const Problem& problem, Variants variants, KernelChoice choice, Arena& workspace)
    : problem_(problem),
      general_(variants == Variants::kLean ? nullptr : &choose_kernel(problem, choice, true)),
      lean_(variants == Variants::kGeneral ? nullptr : choose_lean(problem, choice, general_)),
      sharing_(problem, kernel()),
      taken_tickets_(sharing_.counts_tickets() ? workspace.take<int>(1) : nullptr) {
  if (!cuts_last_wave()) return;
  // Backward, a row has dK and then dV.
  const int dk_width = problem.is_backward ? ceil_div(problem.k.size, 8) * 8 : 0;
  slots_ = Slots(sharing_.last_wave().slots, sharing_.slot_rows(), dk_width + problem.v.size, workspace);
}

Schedule Launches::schedule(const plan::Plan& plan) const {
  return {.taken_tickets = taken_tickets_,
          .order = sharing_.order(),
          .last_wave = sharing_.last_wave(),
          .packed = sharing_.packed(),
          .plan = plan,
          .pattern = problem_.geometry.pattern};
}

void Launches::reset() const { clear(taken_tickets_, taken_tickets_ == nullptr ? 0 : 1, problem_.stream); }

void Launches::launch(const KernelImage& kernel, ForwardParams& params) const {
  params.slots = slots_;
  launch_kernel(kernel, sharing_.clusters(), &params, problem_);
  if (cuts_last_wave()) merge_last_wave(params, problem_);
}

void Launches::launch(const KernelImage& kernel, BackwardParams& params) const {
  if (!cuts_last_wave()) return launch_kernel(kernel, sharing_.clusters(), &params, problem_);
  const auto in_slots = [&](int first_column, int size) {
    return TokenTensor{.data = slots_.values + first_column,
                       .dtype = SPANATTN_FLOAT32,
                       .size = size,
                       .batch_stride = int64_t{slots_.rows} * slots_.width,
                       .token_stride = slots_.width};
  };
  params.cut = sharing_.last_wave().cut(static_cast<int>(sharing_.most_tickets()));
  params.dk_slots = in_slots(0, params.dk.size);
  params.dv_slots = in_slots(ceil_div(params.dk.size, 8) * 8, params.dv.size);
  launch_kernel(kernel, sharing_.clusters(), &params, problem_);
  merge_last_wave(params, problem_);
}

}  // namespace spanattn::cuda

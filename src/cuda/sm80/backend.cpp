#include "cuda/sm80/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cuda/passes.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm80/backward/config.hpp"
#include "cuda/sm80/forward/config.hpp"

namespace spanattn::sm80 {
namespace {

Purpose purpose_of(const Problem& problem) {
  const char* variable = std::getenv("SPANATTN_SM80_TILES");
  const std::string_view forced = variable == nullptr ? "" : variable;
  if (!forced.empty() && forced != "small")
    bad_value("SPANATTN_SM80_TILES is '", forced, "'; it must be 'small' or empty");
  const int bytes = cuda::device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, problem.device.index);
  // An additive mask's plan must serve the general kernel too.
  const bool is_large =
      forced.empty() && bytes >= shared_bytes_for(Purpose::kLargeMemory) && problem.options.addend_count == 0;
  return is_large ? Purpose::kLargeMemory : Purpose::kAny;
}

cuda::KernelChoice forward_kernels(const Problem& problem) {
  static const std::initializer_list<cuda::KernelImage> kernels{
#include "sm80_forward_kernels.inc"
  };
  const Purpose purpose = purpose_of(problem);
  const bool is_narrow = std::max(problem.q.size, problem.v.size) <= kForward64Large.head_size;
  return {kernels, problem.pages && is_narrow && !kForward64Large.reads_pages ? Purpose::kAny : purpose};
}

cuda::KernelChoice backward_kernels(const Problem& problem) {
  static const std::initializer_list<cuda::KernelImage> kernels{
#include "sm80_backward_kernels.inc"
  };
  return {kernels, purpose_of(problem)};
}

template <class Params>
void launch(const cuda::Launches& launches, const plan::Plan& plan, const Params& params) {
  launches.run(plan, params);
}

}  // namespace

std::string why_unusable(spanattn_device device) {
  return cuda::why_not_capable(device, {80, INT32_MAX}, "8.0 or later");
}

Requirements forward_requirements(const Problem& problem) {
  return cuda::forward_requirements(problem, forward_kernels(problem));
}

void forward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  cuda::forward(problem, plan, workspace, forward_kernels(problem), launch);
}

Requirements backward_requirements(const Problem& problem) {
  return cuda::backward_requirements(problem, backward_kernels(problem));
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  cuda::backward(problem, plan, workspace, backward_kernels(problem), launch);
}

}  // namespace spanattn::sm80

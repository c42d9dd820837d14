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

// The narrowest kernel that holds the problem's heads.
const KernelImage* choose_kernel(const Problem& problem, KernelChoice choice, bool is_general) {
  const auto misfit = [&](const KernelImage& kernel) {
    const bool holds = kernel.dtype == problem.q.dtype && kernel.is_general == is_general &&
                       kernel.head_size >= problem.q.size && kernel.value_size >= problem.v.size;
    return std::array{holds ? 0 : 1, kernel.head_size, kernel.purpose == choice.purpose ? 0 : 1,
                      kernel.purpose == Purpose::kAny ? 0 : 1};
  };
  const auto best = std::ranges::min_element(choice.kernels, {}, misfit);
  if (best == choice.kernels.end() || misfit(*best)[0] != 0)
    throw Failure(SPANATTN_UNSUPPORTED, "SPANATTN_KERNEL_FILTER left this call's kernel out of the build");
  return &*best;
}

// Whether all rows of a sequence visit the same tiles.
bool tiles_are_equal(const plan::Geometry& geometry) {
  return geometry.band == plan::Band{} && geometry.pattern.empty();
}

}  // namespace

Launches::Launches(const Problem& problem, Variants variants, KernelChoice choice, Arena& workspace)
    : problem_(problem),
      general_(variants == Variants::kLean ? nullptr : choose_kernel(problem, choice, true)),
      lean_(variants == Variants::kGeneral ? nullptr : choose_kernel(problem, choice, false)),
      heads_per_ticket_(problem.is_backward ? std::max(problem.q.heads / std::max(problem.k.heads, 1), 1) : 1) {
  if (general_ != nullptr && lean_ != nullptr && general_->tile != lean_->tile) lean_ = nullptr;
  plan_rows_ = plan::Plan(problem.geometry, kernel().tile, nullptr).max_rows;
  const int64_t most_tickets = plan_rows_ * (problem.q.heads / heads_per_ticket_);
  const int processors = device_attribute(cudaDevAttrMultiProcessorCount, problem.device.index);
  const int most_clusters =
      std::max(std::max(processors - problem.spare_processors, 0) * kernel().residents / kernel().blocks, 1);
  clusters_ = static_cast<int>(std::min<int64_t>(most_tickets, most_clusters));
  // Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
  const bool jobs_are_equal = tiles_are_equal(problem.geometry) && problem.geometry.batch.is_uniform();
  if (keeps_order() || (most_tickets > clusters_ && !jobs_are_equal)) taken_tickets_ = workspace.take<int>(1);
}

Schedule Launches::schedule(const plan::Plan& plan) const {
  // Sharing the cache among heads only serves to put long tiles first, so equal tiles go one key head at a time.
  constexpr int kCacheBytes = 16 << 20;
  const plan::Geometry& geometry = problem_.geometry;
  const int heads = problem_.q.heads / heads_per_ticket_;
  // What a pass streams for each token: K and V forward; Q, dO and a float32 dQ backward, for each of a ticket's heads.
  const int sizes = problem_.k.size + problem_.v.size;
  const int64_t streamed_bytes =
      problem_.is_backward ? int64_t{heads_per_ticket_} * (2 * sizes + 4 * problem_.q.size) : 2 * sizes;
  return {.taken_tickets = taken_tickets_,
          .order = {.band = geometry.band,
                    .heads = heads,
                    .heads_per_key_head = heads / problem_.k.heads,
                    .heads_per_ticket = heads_per_ticket_,
                    .cached_keys = tiles_are_equal(geometry) ? 0 : static_cast<int>(kCacheBytes / streamed_bytes),
                    .least_last_tickets = tiles_are_equal(geometry) ? 0 : 2 * clusters_,
                    .keeps_order = keeps_order()},
          .plan = plan,
          .pattern = geometry.pattern};
}

void Launches::reset() const { clear(taken_tickets_, taken_tickets_ == nullptr ? 0 : 1, problem_.stream); }

void Launches::launch(const KernelImage& kernel, void* params) const {
  auto* stream = static_cast<cudaStream_t>(problem_.stream);
  allow_shared_memory(kernel, problem_.device.index);
  const auto blocks = static_cast<unsigned>(kernel.blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters_ * blocks),
                                 .blockDim = dim3(kernel.threads),
                                 .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                 .stream = stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1            ? 2U
                                             : kernel.starts_early ? 1U
                                                                   : 0U};
  check(cudaLaunchKernelExC(&shape, kernel.function, &params), "launching the attention kernel");
}

}  // namespace spanattn::cuda

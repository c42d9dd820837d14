#include "cuda/sm90/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::sm90 {
namespace {

void allow_shared_memory(const KernelImage& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, bool> is_allowed;
  const std::scoped_lock lock(mutex);
  bool& allowed = is_allowed[{kernel.function, device}];
  if (allowed) return;
  cuda::check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
              "loading the attention kernel");
  allowed = true;
}

}  // namespace

bool tiles_are_equal(const plan::Geometry& geometry) {
  return geometry.band == plan::Band{} && geometry.pattern.empty();
}

Launch::Launch(const Problem& problem, const KernelImage& kernel, plan::TileShape tile, int heads_per_ticket,
               Arena& workspace)
    : problem_(problem), kernel_(kernel), heads_per_ticket_(heads_per_ticket) {
  const int64_t most_tickets =
      plan::Plan(problem.geometry, tile, nullptr).max_rows * (problem.q.heads / heads_per_ticket);
  const int processors = cuda::device_attribute(cudaDevAttrMultiProcessorCount, problem.device.index);
  clusters_ = static_cast<int>(std::min<int64_t>(most_tickets, processors / kernel.blocks));
  // Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
  const bool jobs_are_equal = tiles_are_equal(problem.geometry) && problem.geometry.batch.is_uniform();
  if (most_tickets > clusters_ && !jobs_are_equal) taken_tickets_ = workspace.take<int>(1);
}

Schedule Launch::schedule(const plan::Plan& plan) const {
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
                    .least_last_tickets = tiles_are_equal(geometry) ? 0 : 2 * clusters_},
          .plan = plan,
          .pattern = geometry.pattern};
}

void Launch::run(void* params) const {
  auto* stream = static_cast<cudaStream_t>(problem_.stream);
  allow_shared_memory(kernel_, problem_.device.index);
  if (taken_tickets_ != nullptr) {
    cuda::check(cudaMemsetAsync(taken_tickets_, 0, sizeof(int), stream), "clearing the ticket counter");
  }
  const auto blocks = static_cast<unsigned>(kernel_.blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters_ * blocks),
                                 .blockDim = dim3(kernel_.threads),
                                 .dynamicSmemBytes = static_cast<size_t>(kernel_.shared_bytes),
                                 .stream = stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1 ? 2U : 1U};
  cuda::check(cudaLaunchKernelExC(&shape, kernel_.function, &params), "launching the attention kernel");
}

void kernel_was_filtered_out() {
  throw Failure(SPANATTN_UNSUPPORTED, "SPANATTN_KERNEL_FILTER left this call's kernel out of the build");
}

}  // namespace spanattn::sm90

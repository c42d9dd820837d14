#include "cuda/sm90/backend.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <map>
#include <mutex>
#include <numbers>
#include <utility>

#include "core/error.hpp"
#include "cuda/aligned.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace spanattn::sm90 {
namespace {

// Within each sequence.
bool tiles_are_equal(const plan::Geometry& geometry) {
  return geometry.band == plan::Band{} && geometry.pattern.empty();
}

// A pair of blocks loads each K and V tile once, but visits the key tiles that either needs, and idles one block where
// a sequence has an odd number of query tiles. Pairing is the only choice that depends on the batch, and changes no
// bit.
Purpose purpose_of(const Problem& problem) {
  constexpr int kLongSequence = 2048;
  const plan::Geometry& geometry = problem.geometry;
  const int sequences = geometry.batch.is_packed ? geometry.batch.packed_sequences : 1;
  const auto is_pair_aligned = [&](const plan::Leaf& leaf) {
    return leaf.kind == plan::Leaf::Kind::kBlocks && !geometry.batch.is_packed &&
           leaf.blocks.block.queries % kHead128Paired.tile().queries == 0;
  };
  const bool rows_are_equal =
      geometry.band == plan::Band{} &&
      std::all_of(geometry.pattern.leaves, geometry.pattern.leaves + geometry.pattern.leaf_count(), is_pair_aligned);
  const bool is_long = std::min(problem.q.tokens, problem.k.tokens) / kLongSequence >= sequences;
  if (rows_are_equal && is_long && problem.q.size > kHead64.head_size) return Purpose::kEqualRows;
  return geometry.pattern.empty() ? Purpose::kAny : Purpose::kSparse;
}

// The narrowest kernel that holds the problem's heads.
const ForwardKernel& choose_kernel(const Problem& problem) {
  static const std::array kernels{
#include "sm90_forward_kernels.inc"
  };
  const Purpose purpose = purpose_of(problem);
  const auto misfit = [&](const ForwardKernel& kernel) {
    const ForwardConfig& config = kernel.config;
    const bool holds =
        kernel.dtype == problem.q.dtype && config.head_size >= problem.q.size && config.value_size >= problem.v.size;
    return std::array{holds ? 0 : 1, config.head_size, config.purpose == purpose ? 0 : 1,
                      config.purpose == Purpose::kAny ? 0 : 1};
  };
  const ForwardKernel& best = *std::ranges::min_element(kernels, {}, misfit);
  if (misfit(best)[0] != 0) {
    throw Failure(SPANATTN_UNSUPPORTED, "SPANATTN_KERNEL_FILTER left this call's kernel out of the build");
  }
  return best;
}

// Kernels take a positive scale. Its sign, or its being zero, goes into a copy of q, where it is exact.
int sign_of_scale(const Problem& problem) {
  const auto scale = static_cast<float>(std::clamp(problem.scale, -1.0, 1.0));
  return scale > 0 ? 1 : scale < 0 ? -1 : 0;
}

// The tensors that the kernel works on: the caller's, or copies in the workspace.
struct Operands {
  Operands(const Problem& problem, const ForwardConfig& config, void* workspace) {
    Arena arena(workspace);
    const auto input = [&](const TokenTensor& tensor, bool must_copy) {
      if (!must_copy && cuda::is_aligned(tensor)) return tensor;
      TokenTensor copy = cuda::take_padded_like(tensor, arena);
      copy.size = tensor.size;  // the padding is never written, so it must not be read
      return copy;
    };
    q = input(problem.q, sign_of_scale(problem) != 1);
    k = input(problem.k, false);
    v = input(problem.v, false);
    out = cuda::is_aligned_and_whole(problem.out) ? problem.out : cuda::take_padded_like(problem.out, arena);

    const int64_t most_tickets = plan::Plan(problem.geometry, config.tile(), nullptr).max_rows * problem.q.heads;
    const int processors = cuda::device_attribute(cudaDevAttrMultiProcessorCount, problem.device.index);
    clusters = static_cast<int>(std::min<int64_t>(most_tickets, processors / config.blocks));
    // Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
    const bool jobs_are_equal = tiles_are_equal(problem.geometry) && problem.geometry.batch.is_uniform();
    if (most_tickets > clusters && !jobs_are_equal) taken_tickets = arena.take<int>(1);
    workspace_bytes = arena.used();
  }

  TokenTensor q, k, v, out;
  int clusters = 0;
  int* taken_tickets = nullptr;
  size_t workspace_bytes = 0;
};

plan::WorkOrder work_order(const Problem& problem) {
  // Sharing the cache among heads only serves to put long tiles first, so equal tiles go one key head at a time.
  constexpr int kCacheBytes = 16 << 20;
  const plan::Geometry& geometry = problem.geometry;
  return {.band = geometry.band,
          .heads = problem.q.heads,
          .heads_per_key_head = problem.q.heads / problem.k.heads,
          .cached_keys = tiles_are_equal(geometry) ? 0 : kCacheBytes / (2 * (problem.k.size + problem.v.size))};
}

ForwardParams make_params(const Problem& problem, const plan::Plan& plan, const Operands& operands,
                          const ForwardConfig& config) {
  const double scale = sign_of_scale(problem) == 0 ? 1 : std::abs(problem.scale);
  ForwardParams params{.out = operands.out,
                       .lse = problem.lse,
                       .scale = static_cast<float>(std::min<double>(scale, FLT_MAX)),
                       .scale_log2 = static_cast<float>(std::min<double>(scale * std::numbers::log2e, FLT_MAX)),
                       .taken_tickets = operands.taken_tickets,
                       .order = work_order(problem),
                       .plan = plan,
                       .pattern = problem.geometry.pattern};
  params.q_map = make_plain_map(operands.q, config.block_queries());
  // A map that is never used must still be valid to prefetch.
  const bool has_keys = problem.k.tokens > 0;
  params.k_map = has_keys ? make_clipping_map(operands.k, config.tile_keys / config.blocks) : params.q_map;
  params.v_map = has_keys ? make_clipping_map(operands.v, config.tile_keys / config.blocks) : params.q_map;
  if (operands.out.dtype != SPANATTN_FLOAT32) params.out_map = make_plain_map(operands.out, kWarpRows);
  return params;
}

void allow_shared_memory(const ForwardKernel& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, bool> is_allowed;
  const std::scoped_lock lock(mutex);
  bool& allowed = is_allowed[{kernel.function, device}];
  if (allowed) return;
  cuda::check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
              "loading the attention kernel");
  allowed = true;
}

void launch(const ForwardKernel& kernel, ForwardParams& params, int clusters, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(kernel.config.blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters * blocks),
                                 .blockDim = dim3(kernel.config.threads()),
                                 .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                 .stream = stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1 ? 2U : 1U};
  void* arguments = &params;
  cuda::check(cudaLaunchKernelExC(&shape, kernel.function, &arguments), "launching the attention kernel");
}

}  // namespace

std::string why_unusable(spanattn_device device) {
  if (device.type != SPANATTN_CUDA) return "it needs an NVIDIA GPU of compute capability 9.0";
  try {
    const int major = cuda::device_attribute(cudaDevAttrComputeCapabilityMajor, device.index);
    const int minor = cuda::device_attribute(cudaDevAttrComputeCapabilityMinor, device.index);
    if (major == 9 && minor == 0) return {};
    return join("it needs compute capability 9.0, and this GPU has ", major, ".", minor);
  } catch (const Failure& failure) {
    return failure.what();
  }
}

Requirements requirements(const Problem& problem) {
  const ForwardConfig& config = choose_kernel(problem).config;
  return {config.tile(), Operands(problem, config, nullptr).workspace_bytes};
}

void forward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  const cuda::DeviceScope scope(problem.device.index);
  auto* stream = static_cast<cudaStream_t>(problem.stream);
  const ForwardKernel& kernel = choose_kernel(problem);
  const Operands operands(problem, kernel.config, workspace);
  ForwardParams params = make_params(problem, plan, operands, kernel.config);
  allow_shared_memory(kernel, problem.device.index);

  const auto copy = [&](const TokenTensor& from, const TokenTensor& to, int sign) {
    if (from.data != to.data && from.vectors() > 0) cuda::copy_tensor(from, to, sign, stream);
  };
  copy(problem.q, operands.q, sign_of_scale(problem));
  copy(problem.k, operands.k, 1);
  copy(problem.v, operands.v, 1);
  if (operands.taken_tickets != nullptr) {
    cuda::check(cudaMemsetAsync(operands.taken_tickets, 0, sizeof(int), stream), "clearing the ticket counter");
  }
  launch(kernel, params, operands.clusters, stream);
  copy(operands.out, problem.out, 1);
}

}  // namespace spanattn::sm90

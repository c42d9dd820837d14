// The forward pass's host side: which kernel, on which tensors.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cuda/aligned.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/backend.hpp"
#include "cuda/sm90/forward/params.hpp"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace spanattn::sm90 {
namespace {

// A pair of blocks loads each K and V tile once, but visits the key tiles that either needs, and idles one block where
// a sequence has an odd number of query tiles. Pairing is the only choice that depends on the batch, and changes no
// bit.
Purpose purpose_of(const Problem& problem) {
  constexpr int kLongSequence = 2048;
  const plan::Geometry& geometry = problem.geometry;
  const int sequences = geometry.batch.is_packed ? geometry.batch.packed_sequences : 1;
  const auto is_pair_aligned = [&](const plan::Leaf& leaf) {
    return leaf.kind == plan::Leaf::Kind::kBlocks && !geometry.batch.is_packed &&
           std::gcd(leaf.blocks.block.queries, leaf.blocks.first_query) % kHead128Paired.tile().queries == 0;
  };
  const bool rows_are_equal =
      geometry.band == plan::Band{} &&
      std::all_of(geometry.pattern.leaves, geometry.pattern.leaves + geometry.pattern.leaf_count(), is_pair_aligned);
  const bool is_long = std::min(problem.q.tokens, problem.k.tokens) / kLongSequence >= sequences;
  if (rows_are_equal && is_long && problem.q.size > kHead64.head_size) return Purpose::kEqualRows;
  return geometry.pattern.empty() ? Purpose::kAny : Purpose::kSparse;
}

// The narrowest kernel that holds the problem's heads.
const ForwardKernel& choose_kernel(const Problem& problem, bool is_general) {
  static const std::array kernels{
#include "sm90_forward_kernels.inc"
  };
  const Purpose purpose = purpose_of(problem);
  const auto misfit = [&](const ForwardKernel& kernel) {
    const ForwardConfig& config = kernel.config;
    const bool holds = kernel.image.dtype == problem.q.dtype && config.is_general == is_general &&
                       config.head_size >= problem.q.size && config.value_size >= problem.v.size;
    return std::array{holds ? 0 : 1, config.head_size, config.purpose == purpose ? 0 : 1,
                      config.purpose == Purpose::kAny ? 0 : 1};
  };
  const ForwardKernel& best = *std::ranges::min_element(kernels, {}, misfit);
  if (misfit(best)[0] != 0) kernel_was_filtered_out();
  return best;
}

// The tensors that the kernel works on, which are the caller's or copies in the workspace, and its launches.
struct Setup {
  Setup(const Problem& problem, void* memory)
      : workspace(memory),
        launches(problem, forward_variants(problem.options), choose_kernel, workspace),
        // The kernel takes a positive scale. Its sign, or its being zero, goes into a copy of q, where it is exact.
        q(problem.scale.sign == 1 ? cuda::readable(problem.q, workspace) : cuda::readable_copy(problem.q, workspace)),
        k(cuda::readable(problem.k, workspace)),
        v(cuda::readable(problem.v, workspace)),
        out(cuda::writable(problem.out, workspace)) {}

  Arena workspace;
  Launches<ForwardKernel> launches;
  TokenTensor q, k, v, out;
};

ForwardParams make_params(const Problem& problem, const Setup& setup) {
  const ForwardConfig& config = setup.launches.config();
  ForwardParams params{.out = setup.out, .lse = problem.lse, .lse_parts = problem.lse_parts, .merges = problem.merges};
  params.q_map = make_plain_map(setup.q, config.block_queries());
  // A map that is never used must still be valid to prefetch.
  const bool has_keys = problem.k.tokens > 0;
  params.k_map = has_keys ? make_clipping_map(setup.k, config.tile_keys / config.blocks) : params.q_map;
  params.v_map = has_keys ? make_clipping_map(setup.v, config.tile_keys / config.blocks) : params.q_map;
  if (setup.out.dtype != SPANATTN_FLOAT32) params.out_map = make_plain_map(setup.out, kWarpRows);
  return params;
}

}  // namespace

Requirements forward_requirements(const Problem& problem) {
  const Setup setup(problem, nullptr);
  return {setup.launches.config().tile(), setup.workspace.used()};
}

void forward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  if (problem.q.vectors() == 0) return;
  const cuda::DeviceScope scope(problem.device.index);
  const Setup setup(problem, workspace);
  const ForwardParams params = make_params(problem, setup);
  cuda::copy_unless_same(problem.q, setup.q, problem.stream, problem.scale.sign);
  cuda::copy_unless_same(problem.k, setup.k, problem.stream);
  cuda::copy_unless_same(problem.v, setup.v, problem.stream);
  if (problem.merges) cuda::copy_unless_same(problem.out, setup.out, problem.stream);
  setup.launches.run(plan, params);
  cuda::copy_unless_same(setup.out, problem.out, problem.stream);
}

}  // namespace spanattn::sm90

#include "cuda/sm90/backend.hpp"

#include <algorithm>
#include <numeric>

#include "cuda/passes.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/backward/params.hpp"
#include "cuda/sm90/forward/params.hpp"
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
  if (rows_are_equal && is_long && !problem.pages && problem.q.size > kHead64.head_size) return Purpose::kEqualRows;
  // At head size 64 only that kernel has the rows to pack.
  const bool packs_narrow_heads = problem.q.size <= kHead64.head_size && cuda::pack_heads(problem).count > 1;
  return geometry.pattern.empty() && !packs_narrow_heads ? Purpose::kAny : Purpose::kSparse;
}

cuda::KernelChoice forward_kernels(const Problem& problem) {
  static const std::initializer_list<cuda::KernelImage> kernels{
#include "sm90_forward_kernels.inc"
  };
  return {kernels, purpose_of(problem)};
}

cuda::KernelChoice backward_kernels() {
  static const std::initializer_list<cuda::KernelImage> kernels{
#include "sm90_backward_kernels.inc"
  };
  return {kernels};
}

// A whole page or tile is one box, and what an edge leaves of one takes few.
PageMaps make_page_maps(const TokenTensor& cache, int tile_keys) {
  const int tallest = std::min(cache.tokens, tile_keys);
  PageMaps maps{.heights = {tallest, tallest > 64 ? 16 : tallest > 16 ? 8 : std::min(tallest, 4), 1}};
  for (int n = 0; n < PageMaps::kCount; ++n) maps.of[n] = make_plain_map(cache, maps.heights[n]);
  return maps;
}

void launch_forward(const cuda::Launches& launches, const plan::Plan& plan, const cuda::ForwardParams& common) {
  const cuda::KernelImage& kernel = launches.kernel();
  const cuda::WorkSharing& sharing = launches.sharing();
  ForwardParams params{common};
  params.q_map = make_plain_map(params.q, sharing.tile().queries / kernel.blocks, sharing.packed().count);
  // A map that is never used must still be valid to prefetch.
  const bool has_keys = plan.batch.keys > 0 && !params.pages;
  params.k_map = has_keys ? make_clipping_map(params.k, kernel.tile.keys / kernel.blocks) : params.q_map;
  params.v_map = has_keys ? make_clipping_map(params.v, kernel.tile.keys / kernel.blocks) : params.q_map;
  if (params.pages) {
    params.k_pages = make_page_maps(params.k, kernel.tile.keys);
    params.v_pages = make_page_maps(params.v, kernel.tile.keys);
  }
  if (params.out.dtype != SPANATTN_FLOAT32) params.out_map = make_plain_map(params.out, kWarpRows);
  launches.run(plan, params);
}

void launch_backward(const cuda::Launches& launches, const plan::Plan& plan, const cuda::BackwardParams& common) {
  const auto [block_keys, tile_queries] = launches.kernel().tile;
  BackwardParams params{common};
  params.ticket_heads = Divisor(std::max(params.q.heads / params.k.heads, 1));
  params.k_map = make_clipping_map(params.k, block_keys);
  params.v_map = make_clipping_map(params.v, block_keys);
  if (params.q.tokens > 0) {
    params.q_map = make_clipping_map(params.q, tile_queries);
    params.dout_map = make_clipping_map(params.dout, tile_queries);
  }
  launches.run(plan, params);
}

}  // namespace

std::string why_unusable(spanattn_device device) { return cuda::why_not_capable(device, {90, 91}, "9.0"); }

Requirements forward_requirements(const Problem& problem) {
  return cuda::forward_requirements(problem, forward_kernels(problem));
}

void forward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  cuda::forward(problem, plan, workspace, forward_kernels(problem), launch_forward);
}

Requirements backward_requirements(const Problem& problem) {
  return cuda::backward_requirements(problem, backward_kernels());
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  cuda::backward(problem, plan, workspace, backward_kernels(), launch_backward);
}

}  // namespace spanattn::sm90

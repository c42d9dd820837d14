// The forward pass of short sequences. They are bound by memory, so each warp takes one head of one sequence, and many
// warps hide each other's waits.
#pragma once

#include "cuda/kernels/short_forward/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/tile/row_output.cuh"
#include "cuda/tile/short_sequence.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm80 {

template <class T>
struct ShortForwardTiles {
  SwizzledTile<kWarpRows, T::kHeadSize> q;  // and then the output
  SwizzledTile<ShortSequence::kKeys, T::kHeadSize> k;
  SwizzledTile<ShortSequence::kKeys, T::kValueSize> v;
};

template <class T>
SPANATTN_DEVICE void attend_short(const cuda::ForwardParams& params, const ShortSequence& sequence, int head,
                                  Interval queries, ShortForwardTiles<T>& tiles) {
  sequence.load_queries(tiles.q, params.q, head, queries);
  ptx::await_copies();
  __syncwarp();
  Accumulator<ShortSequence::kKeys> scores[1] = {};
  multiply<T::kElement, T::kHeadSize>(scores, whole(tiles.q).left(), whole(tiles.k).right_transposed());
  scores[0].hide_all_but(sequence.visible(queries));

  cuda::RowSoftmax<T::kElement> softmax;
  softmax.start();
  softmax.follow(scores[0], params.scale);
  softmax.add(softmax.exponentiate(scores[0], params.scale));
  cuda::Operand<ShortSequence::kKeys> probabilities[1];
  scores[0].template round_into<T::kElement>(probabilities[0]);
  softmax.add_rounded(probabilities[0]);
  Accumulator<T::kValueSize> out[1] = {};
  multiply<T::kElement, ShortSequence::kKeys>(out, left_of(probabilities), whole(tiles.v).right());

  const cuda::RowTotals totals = softmax.totals();
  out[0].scale_rows(totals.inverse_sum);
  const plan::WorkItem item{.sequence = {.batch = sequence.batch}, .head = head, .region = {.queries = queries}};
  const cuda::RowOutput<T::kValueSize> output(params, item, 0);
  output.store_lse(totals);
  output.template store_residuals<T::kElement>(out[0]);
  sequence.store<T::kElement>(out[0], tiles.q, params.out, head, queries.begin, queries);
}

template <class T>
__global__ void __launch_bounds__(cuda::kShortWarps* cuda::kWarpSize)
    short_attention(const __grid_constant__ cuda::ForwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& tiles = reinterpret_cast<ShortForwardTiles<T>*>(memory)[threadIdx.x / cuda::kWarpSize];
  const plan::Plan& plan = params.schedule.plan;
  const int segment = own_warp() / params.q.heads;
  const int head = own_warp() % params.q.heads;
  if (segment >= plan::count_segments(plan)) return;
  const plan::Sequence own = plan::sequence_at(plan, segment);
  if (!own.is_short() || own.queries.empty()) return;

  const ShortSequence sequence{own.batch, params.schedule.order.band.within(own)};
  const int key_head = head / (params.q.heads / params.k.heads);
  sequence.load_keys(tiles.k, params.k, key_head);
  sequence.load_keys(tiles.v, params.v, key_head);
#pragma unroll 1
  for (int first = 0; first < own.queries.size(); first += kWarpRows)
    attend_short<T>(params, sequence, head, own.queries.slice(first, kWarpRows), tiles);
}

template <spanattn_dtype kDtype, const cuda::ShortConfig& kConfig>
  requires(kConfig.pass == Pass::kShortForward)
cuda::KernelImage compiled() {
  using Traits = cuda::KernelTraits<kDtype, kConfig>;
  return Traits::template image<ShortForwardTiles<Traits>[cuda::kShortWarps]>(
      short_attention<Traits>, cuda::launch_as_given<cuda::ForwardParams>);
}

}  // namespace spanattn::sm80

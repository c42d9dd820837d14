#include "cuda/support/merge_splits.hpp"

#include "cuda/host/grid.hpp"
#include "cuda/pipeline/tickets.cuh"
#include "cuda/tile/pieces.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpsOfManyPieces = 16;
constexpr int kThreads = kWarps * kWarpSize;

SPANATTN_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// A warp a row.
template <int kColumns>
__global__ void __launch_bounds__(kThreads) merge_wave_rows(const __grid_constant__ ForwardParams params) {
  const Schedule& schedule = params.schedule;
  const int blocks_a_split = ceil_div(params.results.rows, kWarps);
  const plan::Split split =
      plan::LastWave::split(schedule.order, schedule.plan, schedule.last_wave.cut(count_tickets(schedule)),
                            static_cast<int>(blockIdx.x) / blocks_a_split);
  const int row = static_cast<int>(blockIdx.x) % blocks_a_split * kWarps + warp_index();
  ptx::await_previous_kernel();  // which has itself waited for the plan
  const int heads = schedule.packed.count;
  if (split.count < 2 || row >= split.queries.size() * heads) return;
  MergedPieces<kColumns> merged;
  merged.template merge<4>(split.count, params.results.width, params.scale,
                           [&](int n) { return piece_row(params.results, split.result(n), row); });
  merged.finish(params, split.batch, split.queries.begin + row / heads, split.heads.begin + row % heads);
}

// A warp a row of dK or dV, whose pieces need only be added, in their order.
__global__ void __launch_bounds__(kThreads) add_wave_rows(const __grid_constant__ BackwardParams params) {
  const Schedule& schedule = params.schedule;
  const int keys = schedule.plan.tile.queries;
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  const plan::Split split = plan::LastWave::split(schedule.order, schedule.plan, params.cut, index / (2 * keys));
  const int row = index % keys;
  const bool is_dk = index / keys % 2 == 0;
  const TokenTensor& results = is_dk ? params.dk_results : params.dv_results;
  const TokenTensor& to = is_dk ? params.dk : params.dv;
  ptx::await_previous_kernel();
  if (split.count < 2 || row >= split.queries.size()) return;
  const int64_t offset = to.offset(split.batch, split.queries.begin + row, params.schedule.key_head(split.heads.begin));
  for (int column = WarpTeam::member(); column < to.size; column += kWarpSize) {
    float sum = 0;
    for (int n = 0; n < split.count; ++n)
      sum += static_cast<const float*>(results.data)[results.offset(split.result(n), row, 0) + column];
    if (to.dtype == SPANATTN_FLOAT32) {
      float& held = static_cast<float*>(to.data)[offset + column];
      held = params.dq.accumulates ? held + sum : sum;
    } else {
      static_cast<uint16_t*>(to.data)[offset + column] =
          to.dtype == SPANATTN_BFLOAT16 ? rounded<Bfloat16>(sum).bits : rounded<Float16>(sum).bits;
    }
  }
}

// Where a row has many pieces, each of kRowWarps merges some, and the first their results.
template <int kColumns, int kRowWarps>
__global__ void __launch_bounds__(greater(kWarps, kRowWarps) * kWarpSize, 1)
    merge_decoded_rows(const __grid_constant__ MixedParams params) {
  __shared__ __align__(16) float values[kRowWarps][kColumns];
  __shared__ PieceTotals totals[kRowWarps];
  const auto of_warp = [&](int warp) { return PieceRow{values[warp], &totals[warp]}; };
  constexpr int kBlockRows = greater(kWarps / kRowWarps, 1);
  constexpr int kInFlight = kRowWarps == kWarpsOfManyPieces ? 9 : 4;
  const int heads = params.decoding.heads;
  const int blocks_a_split = static_cast<int>(gridDim.x) / params.split_count;
  const int first_row = static_cast<int>(blockIdx.x) % blocks_a_split * kBlockRows + warp_index() / kRowWarps;
  const int own = warp_index() % kRowWarps;
  const int record = static_cast<int>(blockIdx.x) / blocks_a_split;
  const int pieces = params.even_cut.pieces;
  plan::Split split{record, {0, params.q.tokens}, {0, heads}, pieces, record * pieces, record * pieces + 1};
  ptx::await_previous_kernel();
  if (params.walk != Walk::kRows) split = params.splits[record];
  if (split.count < 2) return;
  for (int row = first_row; row < split.queries.size() * heads; row += blocks_a_split * kBlockRows) {
    MergedPieces<kColumns> merged;
    merged.template merge<kInFlight>(
        ceil_div(split.count - own, kRowWarps), params.results.width, params.scale,
        [&](int n) { return piece_row(params.results, split.result(own + n * kRowWarps), row); });
    if constexpr (kRowWarps > 1) {
      __syncthreads();
      merged.store(of_warp(own), kColumns);
      __syncthreads();
      merged = {};
      if (own == 0) merged.template merge<kColumns == 128 ? 8 : 4>(kRowWarps, kColumns, params.scale, of_warp);
    }
    if (own == 0) merged.finish(params, split.batch, split.queries.begin + row / heads, row % heads);
  }
}

template <class Params>
void launch(void (*function)(Params), int blocks, Params params, const Problem& problem, int warps = kWarps) {
  const Grid grid{.problem = problem,
                  .function = reinterpret_cast<const void*>(function),
                  .clusters = blocks,
                  .threads = warps * kWarpSize,
                  .starts_early = true};
  grid.launch(&params);
}

template <class Function>
Function by_width(const PieceResults& results, Function to_128, Function to_256, Function to_512) {
  return results.width > 256 ? to_512 : results.width > 128 ? to_256 : to_128;
}

}  // namespace

void merge_last_wave(const ForwardParams& params, const Problem& problem) {
  const int blocks = params.schedule.last_wave.results / 2 * ceil_div(params.results.rows, kWarps);
  launch(by_width(params.results, merge_wave_rows<128>, merge_wave_rows<256>, merge_wave_rows<512>), blocks, params,
         problem);
}

void merge_last_wave(const BackwardParams& params, const Problem& problem) {
  const int splits = (params.cut.tickets - params.cut.whole_tickets) / params.cut.pieces;
  launch(add_wave_rows, splits * 2 * params.schedule.plan.tile.queries / kWarps, params, problem);
}

void merge_decoded(const MixedParams& params, const Problem& problem) {
  const plan::Batch& batch = params.schedule.plan.batch;
  const int sequences = batch.rows * batch.sequences_a_row();
  const int mean_queries = batch.queries / batch.sequences_a_row();
  const int rows = clamp_to(mean_queries, 1, params.decoding.most_queries) * params.decoding.heads;
  // The order of the sums follows from this, so with fixed cuts it must not depend on the batch.
  const int pieces =
      params.decoding.has_fixed_cuts ? 1 : std::max(params.decoding.shares / sequences, params.even_cut.pieces);
  if (pieces > 4 && rows * params.split_count <= 16384) {
    if (pieces > 8 * kWarps && params.results.width <= 128)
      return launch(merge_decoded_rows<128, kWarpsOfManyPieces>, params.split_count * rows, params, problem,
                    kWarpsOfManyPieces);
    return launch(by_width(params.results, merge_decoded_rows<128, kWarps>, merge_decoded_rows<256, kWarps>,
                           merge_decoded_rows<512, kWarps>),
                  params.split_count * rows, params, problem);
  }
  launch(by_width(params.results, merge_decoded_rows<128, 1>, merge_decoded_rows<256, 1>, merge_decoded_rows<512, 1>),
         params.split_count * ceil_div(rows, kWarps), params, problem);
}

}  // namespace spanattn::cuda

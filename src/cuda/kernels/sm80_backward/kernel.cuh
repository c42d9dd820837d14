// The backward kernel. A block owns some keys, and keeps their dK and dV in registers over all query tiles and query
// heads, so those sum in one order.
//
// Shared memory is what limits mma.sync, so the warps have two roles, in which each read of it feeds the most products.
// Half find S, P and dV += P dO; the others dP, dS and dK += dS Q. All then share dQ = dS^T K.
#pragma once

#include "cuda/kernels/sm80_backward/weights.cuh"
#include "cuda/pipeline/dq_turn.cuh"
#include "cuda/pipeline/relay.cuh"

namespace spanattn::sm80 {

template <class T>
class BackwardWarp {
 public:
  SPANATTN_DEVICE BackwardWarp(const cuda::BackwardParams& params, BackwardShared<T>& shared)
      : params_(params), shared_(shared) {}

  SPANATTN_DEVICE void run() {
    const int heads = params_.schedule.order.heads_per_ticket;
    job().init(params_.schedule);
    if (threadIdx.x == 0) shared_.init();
    const auto note = [&](const plan::WorkItem& item) {
      shared_.q_offset = params_.q.offset(item.sequence.batch, 0, item.head);
      shared_.dout_offset = params_.dout.offset(item.sequence.batch, 0, item.head);
      shared_.row_offset = params_.rows.index(item.sequence.batch, item.head, 0);
      shared_.steps_before = shared_.steps_after;
      shared_.steps_after += item.tile_count;
    };
    while (job().take_next(params_.schedule, note)) {
      if (job().member() == 0) {
        start_load<T::kThreads>(shared_.k, job().own_rows(params_.k, key_head()), thread());
        start_load<T::kThreads>(shared_.v, job().own_rows(params_.v, key_head()), thread());
        unrolled<T::kKeyFragments>([&](int m) { sums_[m] = {}; });
      }
      load_queries(0);
#pragma unroll 1
      for (int n = 0; n < item().tile_count; ++n) step(n);
      if (params_.dq_marks != nullptr) turn().move_mark(plan::kMaxTokens);
      if (job().member() == heads - 1) finish_keys();
    }
  }

 private:
  using Tile = typename T::Job::Tile;
  // The two warps that share a scheduler have different roles. With two stages the one with dK adds to dQ a step late,
  // so that each is multiplying while the other is not.
  static constexpr bool kIsStaggered = T::kQueryStages > 1;
  static constexpr bool kMendsSinks = T::kElement == Element::kBfloat16 && !T::kIsGeneral && T::kHeadSize <= 128;

  SPANATTN_DEVICE void step(int n) {
    QueryStage<T>& stage = shared_.stages[n % T::kQueryStages];
    const bool has_peaks = await_queries(stage);
    const auto weights = [&] { return WarpWeights<T>(params_, shared_, stage, job().tile(n)); };
    typename WarpWeights<T>::Rounded left;
    if (WarpTeam::any(T::has_dv())) {
      weights().find_probabilities(has_peaks, left);
      shared_.has_probabilities.arrive();
      if constexpr (kIsStaggered) load_queries(n + 1);
      multiply<T::kElement, T::kTileQueries, T::kValueSize>(sums_, left_of(left), part_of(stage.dout, 0).right());
      job().look_ahead(n);
    } else {
      if constexpr (kIsStaggered) load_queries(n + 1);
      if (kIsStaggered && n > 0) add_dq(job().tile(n - 1));
      shared_.has_probabilities.arrive();
      weights().find_ds([&] { shared_.has_probabilities.wait(shared_.steps_before + n); }, left);
      if constexpr (kIsStaggered) shared_.has_ds.arrive();
      multiply<T::kElement, T::kTileQueries>(sums_, left_of(left), part_of(stage.q, 0).right());
      if (kMendsSinks && WarpTeam::any(T::first_key() == 0 && !has_peaks)) weights().mend_sink(sums_[0]);
      if (kIsStaggered && n + 1 < item().tile_count) return;
    }
    if constexpr (kIsStaggered) {
      shared_.has_ds.wait(shared_.steps_before + n);
    } else {
      __syncthreads();
      load_queries(n + 1);
    }
    add_dq(job().tile(ptx::afresh(n)));
  }

  SPANATTN_DEVICE void load_queries(int n) {
    if (n >= item().tile_count) return;
    const Tile tile = job().tile(n);
    QueryStage<T>& stage = shared_.stages[n % T::kQueryStages];
    start_load<T::kThreads>(stage.q, job().rows_of(tile, params_.q, shared_.q_offset), thread());
    start_load<T::kThreads>(stage.dout, job().rows_of(tile, params_.dout, shared_.dout_offset), thread());
    const int row = own_query();
    if (row >= T::kTileQueries) return;
    const int query = tile.first_key + greater(row - tile.empty_columns, 0);
    const cuda::RowStatistics* from = params_.rows.statistics + shared_.row_offset + query;
    ptx::copy_word(ptx::shared_address(&stage.offset[row]), &from->offset);
    ptx::copy_word(ptx::shared_address(&stage.delta[row]), &from->delta);
    ptx::copy_word(ptx::shared_address(&shared_.peaks[row]), &from->peak);
  }

  // A barrier. Returns false only if no query has a peak.
  SPANATTN_DEVICE bool await_queries(QueryStage<T>& stage) {
    ptx::await_copies();
    const int row = own_query();
    const bool is_keyless = row < T::kTileQueries && stage.offset[row] == INFINITY;
    if (__syncthreads_or(is_keyless || (row < T::kTileQueries && shared_.peaks[row] != 0)) == 0) return false;
    // A query that saw no key may hold anything, and 0 x NaN would carry that into dK and dV.
    if (is_keyless) {
      stage.q.clear_row(row);
      stage.dout.clear_row(row);
    }
    __syncthreads();
    return true;
  }

  SPANATTN_DEVICE void add_dq(Tile tile) {
    constexpr int kFragments = T::kDqQueries / kWarpRows;
    constexpr int kParts = T::kDqColumnParts;
    const int first_query = T::warp() / kParts * T::kDqQueries;
    const int part = T::warp() % kParts;
    if (params_.dq_marks != nullptr) turn().await(tile.first_key);
    Accumulator<T::kHeadSize / kParts> dq[kFragments] = {};
    multiply<T::kElement, T::kBlockKeys>(dq,
                                         part_of(shared_.weights, 0, T::kDsStep + first_query / 16).left_transposed(),
                                         part_of<kParts>(shared_.k, 0, part).right());
    // An empty row adds its zeros to the first real one: a condition would put a branch round each addition.
    const int lane = ptx::lane_afresh();
    const int first_row = first_query + lane / 4 - tile.empty_columns;
    float* first = params_.rows.dq_four(shared_.row_offset, tile.first_key, 16 * part) + lane % 4;
    const int64_t four_stride = 4 * int64_t{params_.rows.queries};
    unrolled<2 * kFragments>([&](int eight) {
      float* sums = first + 4 * greater(first_row + 8 * eight, 0);
      unrolled<T::kHeadSize / kParts / 4>([&](int four) {
        ptx::add(sums, dq[eight / 2].values[four / 2 * 4 + eight % 2 * 2 + four % 2]);
        sums += four % 4 < 3 ? four_stride : (4 * kParts - 3) * four_stride;
      });
    });
    if (params_.dq_marks != nullptr) turn().move_mark(tile.first_key + 1);
  }

  SPANATTN_DEVICE void finish_keys() {
    ptx::await_copies();  // a ticket without tiles has not waited for K and V
    __syncthreads();
    if (WarpTeam::any(T::has_dv()))
      return write(value_factor<T>(params_), shared_.v, job().own_rows(params_.dv, key_head()));
    write(params_.dq.scale, shared_.k, job().own_rows(params_.dk, key_head()));
  }

  template <int kColumns>
  SPANATTN_DEVICE void write(float factor, SwizzledTile<T::kBlockKeys, kColumns>& buffer, TileRows to) {
    unrolled<T::kKeyFragments>([&](int m) { sums_[m].scale_rows({factor, factor}); });
    if (to.tensor.dtype == SPANATTN_FLOAT32) {
      const cuda::RelayLeg leg(params_, item());
      const bool adds = leg.await_turn(T::kWarps);
      unrolled<2 * T::kKeyFragments>([&](int eight) { write_wide<kColumns>(eight, to, adds); });
      return leg.pass_turn();
    }
    unrolled<T::kKeyFragments>(
        [&](int m) { part_of(buffer, T::first_key()).template store<T::kElement, kColumns / 16>(m, sums_[m]); });
    __syncwarp();
    to.rows = to.rows & Interval{T::first_key(), T::first_key(T::kKeyFragments)};
    store_rows<cuda::kWarpSize>(buffer, to, ptx::lane_afresh());
  }

  // The warp's eight rows of this index.
  template <int kColumns>
  SPANATTN_DEVICE void write_wide(int eight, const TileRows& to, bool adds) const {
    const int lane = ptx::lane_afresh();
    const int row = T::first_key() + 8 * eight + lane / 4;
    const int columns = row < to.rows.end ? to.tensor.size - 2 * (lane % 4) : 0;
    float2* pairs = reinterpret_cast<float2*>(to.vector<float>(row)) + lane % 4;
    unrolled<kColumns / 8>([&](int n) {
      if (8 * n >= columns) return;
      const float* own = sums_[eight / 2].values + 4 * n + eight % 2 * 2;
      const float2 held = adds ? pairs[4 * n] : float2{};
      pairs[4 * n] = {held.x + own[0], held.y + own[1]};
    });
  }

  SPANATTN_DEVICE cuda::DqTurn turn() const { return {params_, item(), T::warp(), T::kWarps}; }
  SPANATTN_DEVICE typename T::Job& job() const { return shared_.job; }
  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.job.item(); }
  SPANATTN_DEVICE int key_head() const { return params_.schedule.key_head(item().head); }
  // Whose statistics the thread loads. Counted from the last warp, since the first lists the tiles.
  SPANATTN_DEVICE static int own_query() { return T::kThreads - 1 - thread(); }
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh(); }

  const cuda::BackwardParams& params_;
  BackwardShared<T>& shared_;
  Accumulator<T::kHeadSize> sums_[T::kKeyFragments];  // dK or dV, which is no wider
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    backward_attention(const __grid_constant__ cuda::BackwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  BackwardWarp<T>(params, *reinterpret_cast<BackwardShared<T>*>(memory)).run();
}

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = BackwardTraits<kDtype, kConfig>;
  return Traits::template image<BackwardShared<Traits>>(backward_attention<Traits>,
                                                        cuda::launch_as_given<cuda::BackwardParams>);
}

}  // namespace spanattn::sm80

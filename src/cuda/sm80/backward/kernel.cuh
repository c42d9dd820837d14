// The backward kernel. A block owns some keys, and keeps their dK and dV in registers over all query tiles and query
// heads, so those sum in one order.
//
// A step has two phases with a barrier between. The first leaves P and dS in shared memory. The second reads them for
// dV += P dO, dK += dS Q and dQ = dS^T K, each divided among the warps in the squarest parts.
#pragma once

#include "cuda/common/dq_turn.cuh"
#include "cuda/sm80/backward/weights.cuh"

namespace spanattn::sm80 {

template <class T>
class BackwardWarp {
 public:
  SPANATTN_DEVICE BackwardWarp(const cuda::BackwardParams& params, BackwardShared<T>& shared)
      : params_(params), shared_(shared) {}

  SPANATTN_DEVICE void run() {
    const int heads = params_.schedule.order.heads_per_ticket;
    job().init(params_.schedule);
    const auto note = [&](const plan::WorkItem& item) {
      shared_.q_offset = params_.q.offset(item.sequence.batch, 0, item.head);
      shared_.dout_offset = params_.dout.offset(item.sequence.batch, 0, item.head);
      shared_.row_offset = params_.rows.index(item.sequence.batch, item.head, 0);
    };
    while (job().take_next(params_.schedule, note)) {
      if (job().member() == 0) {
        start_load<T::kThreads>(shared_.k, job().own_rows(params_.k, item().head / heads), thread());
        start_load<T::kThreads>(shared_.v, job().own_rows(params_.v, item().head / heads), thread());
        unrolled<T::kKeyFragments>([&](int m) {
          dk_[m] = {};
          dv_[m] = {};
        });
      }
      load_queries(0);
#pragma unroll 1
      for (int n = 0; n < item().tile_count; ++n) step(n);
      if (params_.dq_marks != nullptr) turn().move_mark(plan::kMaxTokens);
      if (job().member() == heads - 1) finish_keys(item().head / heads);
    }
  }

 private:
  using Tile = typename T::Job::Tile;
  // The two warps that share a scheduler are in different halves. With two stages they load, and add to dQ, at opposite
  // ends of a phase, so that one is multiplying meanwhile.
  static constexpr bool kIsStaggered = T::kQueryStages > 1;
  static constexpr int kSlopesStep = T::kTileQueries / 16;  // where dS starts among the weights

  SPANATTN_DEVICE void step(int n) {
    QueryStage<T>& stage = shared_.stages[n % T::kQueryStages];
    const bool has_peaks = await_queries(stage);
    if (kIsStaggered && T::half() == 1) load_queries(n + 1);
    job().look_ahead(n);
    WarpWeights<T>(params_, shared_, stage, job().tile(n)).write(has_peaks);
    if (kIsStaggered && T::half() == 0) load_queries(n + 1);
    __syncthreads();

    if (params_.dq_marks != nullptr) turn().await(job().tile(n).first_key);
    if (kIsStaggered && T::half() == 0) add_dq(job().tile(n));
    multiply<T::kElement, T::kTileQueries>(dv_, part_of(shared_.weights, T::first_key()).left(),
                                           part_of<2>(stage.dout, 0, T::half()).right());
    multiply<T::kElement, T::kTileQueries>(dk_, part_of(shared_.weights, T::first_key(), kSlopesStep).left(),
                                           part_of<2>(stage.q, 0, T::half()).right());
    if constexpr (!kIsStaggered) {
      __syncthreads();
      load_queries(n + 1);
    }
    if (!kIsStaggered || T::half() == 1) add_dq(job().tile(n));
    if (params_.dq_marks != nullptr) turn().move_mark(job().tile(n).first_key + 1);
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
    constexpr int kFragments = T::kHalfQueries / kWarpRows;
    Accumulator<T::kHeadSize / T::kRanks> dq[kFragments] = {};
    multiply<T::kElement, T::kBlockKeys>(
        dq, part_of(shared_.weights, 0, kSlopesStep + T::first_query() / 16).left_transposed(),
        part_of<T::kRanks>(shared_.k, 0, T::rank()).right());
    // An empty row adds its zeros to the first real one: a condition would put a branch round each addition.
    const int lane = ptx::lane_afresh();
    const int first_row = T::first_query() + lane / 4 - tile.empty_columns;
    float* first = params_.rows.dq_four(shared_.row_offset, tile.first_key, 16 * T::rank()) + lane % 4;
    const int64_t four_stride = 4 * int64_t{params_.rows.queries};
    unrolled<2 * kFragments>([&](int eight) {
      float* sums = first + 4 * greater(first_row + 8 * eight, 0);
      unrolled<T::kHeadSize / T::kRanks / 4>([&](int four) {
        ptx::add(sums, dq[eight / 2].values[four / 2 * 4 + eight % 2 * 2 + four % 2]);
        sums += four % 4 < 3 ? four_stride : (4 * T::kRanks - 3) * four_stride;
      });
    });
  }

  SPANATTN_DEVICE void finish_keys(int key_head) {
    ptx::await_copies();  // a ticket without tiles has not waited for K and V
    __syncthreads();
    write(dk_, params_.dk_scale, shared_.k, job().own_rows(params_.dk, key_head));
    write(dv_, T::kIsGeneral ? params_.changes.options.dropout.factor : 1, shared_.v,
          job().own_rows(params_.dv, key_head));
  }

  template <int kColumns>
  SPANATTN_DEVICE void write(Accumulator<kColumns / 2> (&sums)[T::kKeyFragments], float factor,
                             SwizzledTile<T::kBlockKeys, kColumns>& buffer, const TileRows& to) {
    unrolled<T::kKeyFragments>([&](int m) { sums[m].scale_rows({factor, factor}); });
    if (to.tensor.dtype == SPANATTN_FLOAT32) {
      return unrolled<2 * T::kKeyFragments>([&](int eight) { write_wide(sums[eight / 2], eight, to); });
    }
    unrolled<T::kKeyFragments>(
        [&](int m) { part_of<2>(buffer, T::first_key(), T::half()).template store<T::kElement>(m, sums[m]); });
    __syncthreads();
    store_rows<T::kThreads>(buffer, to, thread());
  }

  // The warp's eight rows of this index.
  template <int kColumns>
  SPANATTN_DEVICE void write_wide(const Accumulator<kColumns>& sums, int eight, const TileRows& to) const {
    const int lane = ptx::lane_afresh();
    const int row = T::first_key() + 8 * eight + lane / 4;
    const int first_column = 16 * T::half() + 2 * (lane % 4);
    const int columns = row < to.rows.end ? to.tensor.size - first_column : 0;
    float* vector = to.vector<float>(row) + first_column;
    unrolled<kColumns / 8>([&](int n) {
      const int column = n / 2 * 32 + n % 2 * 8;
      if (column >= columns) return;
      float2& pair = *reinterpret_cast<float2*>(vector + column);
      const float2 held = params_.accumulates ? pair : float2{};
      pair = {held.x + sums.values[4 * n + eight % 2 * 2], held.y + sums.values[4 * n + eight % 2 * 2 + 1]};
    });
  }

  SPANATTN_DEVICE cuda::DqTurn turn() const { return {params_, item(), T::warp(), T::kWarps}; }
  SPANATTN_DEVICE typename T::Job& job() const { return shared_.job; }
  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.job.item(); }
  // Whose statistics the thread loads. Counted from the last warp, since the first lists the tiles.
  SPANATTN_DEVICE static int own_query() { return T::kThreads - 1 - thread(); }
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh(); }

  const cuda::BackwardParams& params_;
  BackwardShared<T>& shared_;
  Accumulator<T::kHeadSize / 2> dk_[T::kKeyFragments];
  Accumulator<T::kValueSize / 2> dv_[T::kKeyFragments];
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    backward_attention(const __grid_constant__ cuda::BackwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  BackwardWarp<T>(params, *reinterpret_cast<BackwardShared<T>*>(memory)).run();
}

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage backward_kernel() {
  using Traits = BackwardTraits<kDtype, kConfig>;
  static_assert(fits(kConfig.purpose, sizeof(BackwardShared<Traits>), 1));
  return {.dtype = kDtype,
          .head_size = kConfig.head_size,
          .value_size = kConfig.value_size,
          .is_general = kConfig.is_general,
          .purpose = kConfig.purpose,
          .tile = kConfig.tile(),
          .function = reinterpret_cast<const void*>(backward_attention<Traits>),
          .shared_bytes = sizeof(BackwardShared<Traits>),
          .threads = Traits::kThreads,
          .dq_layout = cuda::DqLayout::kFours,
          .dq_marks = kConfig.warps};
}

}  // namespace spanattn::sm80

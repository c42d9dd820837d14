// The decoding kernel, which is bound by memory. A block streams the keys of its jobs past up to 64 rows, each a
// query of a head. With fewer rows its warps hold the same ones, take turns at the keys, and merge at the job's end.
#pragma once

#include <type_traits>

#include "cuda/kernels/decode/byte_tiles.cuh"
#include "cuda/tile/pieces.cuh"
#include "cuda/tile/softcap.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm80 {

struct alignas(8) AlibiRow {
  int distance;  // to the job's origin
  float slope;
};

template <class T>
struct DecodeShared {
  using Tiles = std::conditional_t<T::kHasBytes, ByteTiles<T>, HalfTiles<T>>;
  using Stream = KeyStream<T, Tiles>;
  struct Results {
    float values[T::kWarps * kWarpRows][T::kValueSize + 8];  // the padding spreads a fragment's rows over the banks
    cuda::PieceTotals totals[T::kWarps * kWarpRows];
  };

  union {
    Stream stream;
    Results results;  // at a job's end
  };
  union {
    AlibiRow alibi[plan::Decoding::kRows];
    float2 score_scales[T::kThreads / 4];  // with bytes, of a thread's two rows
  };
  cuda::BlockJobs<T> jobs;
};

template <class T>
class DecodedJob {
 public:
  SPANATTN_DEVICE DecodedJob(const cuda::MixedParams& params, DecodeShared<T>& shared, cuda::TileCursor<T>& loading)
      : params_(params), shared_(shared), job_(shared.jobs.current), loading_(loading) {}

  SPANATTN_DEVICE void start_loads() {
    loading_ = {};
    const TokenTensor& q = params_.q;
    start_gather<T::kThreads>(
        shared_.stream.queries(), q, {0, job_.rows}, T::thread(),
        [&](int row) { return q.offset(job_.item.sequence.batch, job_.query_of(row), job_.head_of(row)); },
        kWarpRows << row_shift());
#pragma unroll 1
    for (int n = 0; n < kAhead; ++n) load_tile(n);
  }

  SPANATTN_DEVICE void run() {
    if (T::kHasAlibi && params_.changes.is_needed) find_slopes();
    await_tile();
    if constexpr (T::kHasBytes) {
      const cuda::RowValues inverse = Tiles::read_queries(shared_.stream.queries(), first_row(), q_[0]);
      if (lane() % 4 == 0)
        shared_.score_scales[T::thread() / 4] = {inverse[0] * job_.k_scale, inverse[1] * job_.k_scale};
    } else {
      Tiles::read_queries(shared_.stream.queries(), first_row(), q_[0]);
    }
    softmax_.start();
    cuda::TileCursor<T> computing;

#pragma unroll 1
    for (int n = 0; n < job_.item.tile_count; ++n) {
      await_tile();
      load_tile(n + kAhead);
      const cuda::RowTile tile = computing.tile(job_, n);
      const plan::CellBits visible = cuda::visible_cells<T>(params_, job_, tile, first_row());
      const int keys = lesser(job_.entries.end - tile.first, +T::kTileKeys);
#pragma unroll 1
      for (int first = (warp() >> row_shift()) * kStepKeys; first < keys; first += key_warps() * kStepKeys)
        step(shared_.stream.tiles(n), first, n * T::kTileKeys + first,
             {{visible.rows[0] >> first / 4, visible.rows[1] >> first / 4}});
    }
    finish();
  }

 private:
  using Tiles = typename DecodeShared<T>::Tiles;
  static constexpr int kStepKeys = 16;
  static constexpr int kAhead = DecodeShared<T>::Stream::kAhead;

  SPANATTN_DEVICE static void await_tile() {
    ptx::await_copies<kAhead - 1>();
    __syncthreads();
  }

  SPANATTN_DEVICE void load_tile(int n) {
    if (n < job_.item.tile_count) shared_.stream.tiles(n).load(params_, job_, loading_.tile(job_, n));
    ptx::commit_copies();
  }

  SPANATTN_DEVICE void find_slopes() {
    const plan::Sequence& sequence = job_.item.sequence;
    const HeadTable& slopes = params_.changes.options.alibi_slopes;
    const int row = T::thread();
    if (row >= plan::Decoding::kRows) return;
    shared_.alibi[row] = {(job_.origin - sequence.whole_keys.end) - (job_.query_of(row) - sequence.whole_queries.end),
                          slopes.rows > 0 ? slopes.at(sequence.index, job_.head_of(row)) : 0};
  }

  // `first` counts in the tile, and `passed` in the job.
  SPANATTN_DEVICE void step(const Tiles& stage, int first, int passed, plan::CellBits visible) {
    Accumulator<kStepKeys> scores[1] = {};
    stage.add_scores(scores, q_, first);
    if constexpr (T::kHasBytes) {
      const float2 scales = shared_.score_scales[T::thread() / 4];
      scores[0].scale_rows({scales.x, scales.y});
    }
    if (params_.changes.is_needed) {
      cuda::scale_and_cap(params_.changes, scores[0], [](int, const auto&) {});
      if constexpr (T::kHasAlibi) add_alibi(scores[0], passed);
    }
    scores[0].hide_all_but(visible);
    const cuda::Rescale rescale = softmax_.follow(scores[0], params_.scale);
    if (rescale.is_needed) out_[0].scale_rows(rescale.factor);
    softmax_.add(softmax_.exponentiate(scores[0], params_.scale));
    cuda::Operand<kStepKeys> probabilities[1];
    if constexpr (T::kHasBytes) scores[0].scale_rows({Tiles::kProbabilityUnit, Tiles::kProbabilityUnit});
    scores[0].template round_into<Tiles::kElement>(probabilities[0]);
    stage.add_values(out_, probabilities, first);
    if (!T::kHasBytes && params_.has(cuda::kWeightExcess)) softmax_.add_rounded(probabilities[0]);
  }

  SPANATTN_DEVICE void add_alibi(Accumulator<kStepKeys>& scores, int passed) const {
    const AlibiRow rows[] = {shared_.alibi[first_row() + lane() / 4], shared_.alibi[first_row() + lane() / 4 + 8]};
    scores.for_each([&](float& score, int row, int bit) {
      const int distance = rows[row].distance + passed + 2 * (lane() % 4) + cuda::column_of(bit);
      score = fmaf(-rows[row].slope, fabsf(static_cast<float>(distance)), score);
    });
  }

  SPANATTN_DEVICE void finish() {
    const cuda::RowTotals totals = softmax_.template totals</*kHasExcess=*/!T::kHasBytes>();
    float v_scale = 1;
    if constexpr (T::kHasBytes) v_scale = job_.v_scale * (1 / Tiles::kProbabilityUnit);
    out_[0].scale_rows({totals.inverse_sum[0] * v_scale, totals.inverse_sum[1] * v_scale});
    const auto result = [&](int row) {
      return cuda::PieceRow{shared_.results.values[row], &shared_.results.totals[row]};
    };
    __syncthreads();
    unrolled<2>([&](int own) {
      const cuda::PieceRow to = result(warp() * kWarpRows + lane() / 4 + 8 * own);
      Tiles::store_row(out_[0], own, to.values);
      if (lane() % 4 == 0) *to.totals = {totals.peak[own], totals.log_sum[own], totals.excess[own]};
    });
    __syncthreads();
    constexpr int kLanes = T::kValueSize / 16;
#pragma unroll 1
    for (int row = T::thread() / kLanes; row < job_.rows; row += T::kThreads / kLanes) {
      cuda::MergedPieces<T::kValueSize, kLanes> merged;
      merged.template merge<T::kWarps>(key_warps(), T::kValueSize, params_.scale,
                                       [&](int n) { return result((n * kWarpRows << row_shift()) + row); });
      if (job_.item.result < 0) {
        merged.finish(params_, job_.item.sequence.batch, job_.query_of(row), job_.head_of(row));
      } else {
        merged.store(piece_row(params_.results, job_.item.result, job_.result_row(row)), params_.results.width);
      }
    }
  }

  // 2 to this power of the warps hold different rows.
  SPANATTN_DEVICE int row_shift() const { return lesser((job_.rows - 1) >> 4, 2); }
  SPANATTN_DEVICE int first_row() const { return (warp() & ((1 << row_shift()) - 1)) * kWarpRows; }
  SPANATTN_DEVICE int key_warps() const { return T::kWarps >> row_shift(); }
  SPANATTN_DEVICE static int warp() { return T::thread() >> 5; }
  SPANATTN_DEVICE static int lane() { return T::lane(); }

  const cuda::MixedParams& params_;
  DecodeShared<T>& shared_;
  const cuda::RowJob& job_;
  cuda::TileCursor<T>& loading_;

  cuda::Operand<T::kHeadSize> q_[1];
  Accumulator<T::kValueSize> out_[1] = {};
  cuda::RowSoftmax<T::kElement> softmax_;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 2) decode_attention(const __grid_constant__ cuda::MixedParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<DecodeShared<T>*>(memory);
  ptx::await_previous_kernel();
  cuda::TileCursor<T> loading;
  shared.jobs.run_each(
      params, [&] { DecodedJob<T>(params, shared, loading).start_loads(); },
      [&] { DecodedJob<T>(params, shared, loading).run(); });
}

template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = DecodeTraits<kDtype, kConfig>;
  return Traits::template image<DecodeShared<Traits>>(decode_attention<Traits>,
                                                      cuda::launch_as_given<cuda::MixedParams>);
}

}  // namespace spanattn::sm80

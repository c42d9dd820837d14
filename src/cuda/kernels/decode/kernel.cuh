// The decoding kernel, which is bound by memory. A block streams the keys of its jobs past up to 64 rows, each a
// query of a head. With fewer rows its warps hold the same ones, take turns at the keys, and merge at the job's end.
#pragma once

#include <type_traits>

#include "cuda/kernels/decode/stream.cuh"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/pieces.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm80 {

struct alignas(8) AlibiRow {
  int distance;  // to the job's origin
  float slope;
};

template <class T>
struct DecodeShared {
  using Stream = std::conditional_t<T::kHasBytes, ByteStream<T>, HalfStream<T>>;
  struct Results {
    float values[T::kWarps * kWarpRows][T::kValueSize + 8];  // the padding spreads a fragment's rows over the banks
    cuda::PieceTotals totals[T::kWarps * kWarpRows];
  };

  union {
    Stream stream;
    Results results;  // at a job's end
  };
  AlibiRow alibi[plan::Decoding::kRows];
  cuda::TileCursor<T> loading[T::kWarps], computing[T::kWarps];  // for want of registers
  cuda::RowJob job;
  cuda::JobFinder<T> finder;
};

template <class T>
class DecodedJob {
 public:
  SPANATTN_DEVICE DecodedJob(const cuda::MixedParams& params, DecodeShared<T>& shared)
      : params_(params), shared_(shared), job_(shared.job) {}

  SPANATTN_DEVICE void run() {
    start_loads();
    if (T::kHasAlibi && params_.changes.is_needed) find_slopes();
    ptx::await_copies<kAhead - 1>();
    __syncthreads();
    const auto queries = part(shared_.stream.queries(), first_row()).left();
    unrolled<T::kHeadSize / 16>([&](int deep) { queries(q_[0].steps[deep], 0, deep); });
    softmax_.start();

#pragma unroll 1
    for (int n = 0; n < job_.item.tile_count; ++n) {
      const KeyStage<T>& stage = shared_.stream.await(n, [&] { load_tile(n + kAhead); });
      const cuda::RowTile tile = tile_of(shared_.computing, n);
      const plan::CellBits visible = cuda::visible_cells<T>(params_, job_, tile, first_row());
      const int keys = lesser(job_.entries.end - tile.first, +T::kTileKeys);
#pragma unroll 1
      for (int first = (warp() >> row_shift_) * kStepKeys; first < keys; first += key_warps() * kStepKeys)
        step(stage, first, n * T::kTileKeys + first, {{visible.rows[0] >> first / 4, visible.rows[1] >> first / 4}});
    }
    finish();
  }

 private:
  static constexpr int kStepKeys = 16;
  static constexpr int kAhead = DecodeShared<T>::Stream::kAhead;

  SPANATTN_DEVICE void start_loads() {
    const TokenTensor& q = params_.q;
    start_gather<T::kThreads>(shared_.stream.queries(), q, {0, job_.rows}, T::thread(), [&](int row) {
      return q.offset(job_.item.sequence.batch, job_.query_of(row), job_.head_of(row));
    });
#pragma unroll 1
    for (int n = 0; n < kAhead; ++n) load_tile(n);
  }

  SPANATTN_DEVICE cuda::RowTile tile_of(cuda::TileCursor<T> (&cursors)[T::kWarps], int n) const {
    cuda::TileCursor<T> cursor = T::kWalksTickets && n > 0 ? cursors[warp()] : cuda::TileCursor<T>{};
    const cuda::RowTile tile = cursor.tile(job_, n);
    if constexpr (T::kWalksTickets) {
      __syncwarp();
      if (lane() == 0) cursors[warp()] = cursor;
      __syncwarp();
    }
    return tile;
  }

  SPANATTN_DEVICE void load_tile(int n) {
    if (n < job_.item.tile_count) shared_.stream.load(params_, job_, tile_of(shared_.loading, n), n);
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
  SPANATTN_DEVICE void step(const KeyStage<T>& stage, int first, int passed, plan::CellBits visible) {
    Accumulator<kStepKeys> scores[1] = {};
    multiply<T::kElement, T::kHeadSize>(scores, left_of(q_), part(stage.k, first).right_transposed());
    if constexpr (T::kHasScales) scores[0].scale_rows({job_.k_scale, job_.k_scale});
    if (params_.changes.is_needed) {
      cuda::scale_and_cap(params_.changes, scores[0], [](int, const auto&) {});
      if constexpr (T::kHasAlibi) add_alibi(scores[0], passed);
    }
    scores[0].hide_all_but(visible);
    const cuda::Rescale rescale = softmax_.follow(scores[0], params_.scale);
    if (rescale.is_needed) out_[0].scale_rows(rescale.factor);
    softmax_.add(softmax_.exponentiate(scores[0], params_.scale));
    cuda::Operand<kStepKeys> probabilities[1];
    scores[0].template round_into<T::kElement>(probabilities[0]);
    multiply<T::kElement, kStepKeys>(out_, left_of(probabilities), part(stage.v, first).right());
    if (params_.weight_excess.data != nullptr) softmax_.add_rounded(probabilities[0]);
  }

  SPANATTN_DEVICE void add_alibi(Accumulator<kStepKeys>& scores, int passed) const {
    const AlibiRow rows[] = {shared_.alibi[first_row() + lane() / 4], shared_.alibi[first_row() + lane() / 4 + 8]};
    scores.for_each([&](float& score, int row, int bit) {
      const int distance = rows[row].distance + passed + 2 * (lane() % 4) + cuda::column_of(bit);
      score = fmaf(-rows[row].slope, fabsf(static_cast<float>(distance)), score);
    });
  }

  SPANATTN_DEVICE void finish() {
    const cuda::RowTotals totals = softmax_.totals();
    const float v_scale = T::kHasScales ? job_.v_scale : 1;
    out_[0].scale_rows({totals.inverse_sum[0] * v_scale, totals.inverse_sum[1] * v_scale});
    const auto result = [&](int row) {
      return cuda::PieceRow{shared_.results.values[row], &shared_.results.totals[row]};
    };
    __syncthreads();
    unrolled<2>([&](int own) {
      const cuda::PieceRow to = result(warp() * kWarpRows + lane() / 4 + 8 * own);
      out_[0].store_row(own, lane(), reinterpret_cast<float2*>(to.values), T::kValueSize, make_float2);
      if (lane() % 4 == 0) *to.totals = {totals.peak[own], totals.log_sum[own], totals.excess[own]};
    });
    __syncthreads();
    constexpr int kLanes = T::kValueSize / 16;
#pragma unroll 1
    for (int row = T::thread() / kLanes; row < job_.rows; row += T::kThreads / kLanes) {
      cuda::MergedPieces<T::kValueSize, kLanes> merged;
      merged.template merge<T::kWarps>(key_warps(), T::kValueSize, params_.scale,
                                       [&](int n) { return result((n * kWarpRows << row_shift_) + row); });
      if (job_.item.result < 0) {
        merged.finish(params_, job_.item.sequence.batch, job_.query_of(row), job_.head_of(row));
      } else {
        merged.store(piece_row(params_.results, job_.item.result, job_.result_row(row)), params_.results.width);
      }
    }
  }

  template <class SomeTile>
  SPANATTN_DEVICE static TilePart<SomeTile> part(const SomeTile& tile, int row) {
    return {tile, row, 0, lane()};
  }

  SPANATTN_DEVICE int first_row() const { return (warp() & ((1 << row_shift_) - 1)) * kWarpRows; }
  SPANATTN_DEVICE int key_warps() const { return T::kWarps >> row_shift_; }
  SPANATTN_DEVICE static int warp() { return T::thread() >> 5; }
  SPANATTN_DEVICE static int lane() { return T::thread() & (cuda::kWarpSize - 1); }

  const cuda::MixedParams& params_;
  DecodeShared<T>& shared_;
  const cuda::RowJob& job_;
  // 2 to this power of the warps hold different rows.
  int row_shift_ = lesser((job_.rows - 1) / kWarpRows, 2);

  cuda::Operand<T::kHeadSize> q_[1];
  Accumulator<T::kValueSize> out_[1] = {};
  cuda::RowSoftmax<T::kElement> softmax_;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 2) decode_attention(const __grid_constant__ cuda::MixedParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<DecodeShared<T>*>(memory);
  ptx::await_previous_kernel();
  cuda::for_each_job(params, shared.finder, shared.job, [&] { DecodedJob<T>(params, shared).run(); });
}

template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = DecodeTraits<kDtype, kConfig>;
  return Traits::template image<DecodeShared<Traits>>(decode_attention<Traits>,
                                                      cuda::launch_as_given<cuda::MixedParams>);
}

}  // namespace spanattn::sm80

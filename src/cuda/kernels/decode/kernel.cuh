// The decoding kernel, which is bound by memory. A block streams the keys of its pieces past up to 64 rows, each a
// query of a head. With fewer rows its warps hold the same ones, take turns at the keys, and merge at the piece's end.
#pragma once

#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/mma_tiles.cuh"
#include "cuda/tile/pieces.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
struct DecodeTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kStages = DecodeConfig::kStages;
  static constexpr int kWarps = plan::Decoding::kRows / kWarpRows;
  static constexpr int kThreads = kConfig.row().threads;
};

// Keys count from the piece's first.
struct alignas(16) DecodedRow {
  Interval seen;
  int distance;  // ALiBi's, to key 0
  float slope;
};

template <class T>
struct DecodeShared {
  union Stage {
    struct {
      SwizzledTile<T::kTileKeys, T::kHeadSize> k;
      SwizzledTile<T::kTileKeys, T::kValueSize> v;
    };
    SwizzledTile<plan::Decoding::kRows, T::kHeadSize> q;  // in the last, on its way to registers
  };
  struct Results {
    float values[T::kWarps * kWarpRows][T::kValueSize + 8];  // the padding spreads a fragment's rows over the banks
    cuda::PieceTotals totals[T::kWarps * kWarpRows];
  };

  union {
    Stage stages[T::kStages];
    Results results;  // at a piece's end
  };
  // For want of registers.
  DecodedRow rows[plan::Decoding::kRows];
  plan::DecodingPiece piece;
  Interval heads;
  int key_head;
  uint32_t first_slot;
};

template <class T>
class DecodedPiece {
 public:
  SPANATTN_DEVICE DecodedPiece(const cuda::DecodeParams& params, DecodeShared<T>& shared)
      : params_(params), shared_(shared), piece_(shared.piece), heads_(shared.heads) {}

  SPANATTN_DEVICE void run() {
    start_loads();
    find_rows();
    ptx::await_copies<T::kStages - 2>();
    __syncthreads();
    const auto queries = part(shared_.stages[T::kStages - 1].q, first_row()).left();
    unrolled<T::kHeadSize / 16>([&](int deep) { queries(q_[0].steps[deep], 0, deep); });
    softmax_.start();

#pragma unroll 1
    for (int n = 0; n < tile_count(); ++n) {
      ptx::await_copies<T::kStages - 2>();
      __syncthreads();
      load_tile(n + T::kStages - 1);
      ptx::commit_copies();
      const int keys = lesser(piece_.keys.size() - n * T::kTileKeys, T::kTileKeys);
#pragma unroll 1
      for (int first = (warp() >> row_shift_) * kStepKeys; first < keys; first += key_warps() * kStepKeys)
        step(shared_.stages[n % T::kStages], first, n * T::kTileKeys + first);
    }
    finish();
  }

 private:
  static constexpr int kStepKeys = 16;
  using Stage = typename DecodeShared<T>::Stage;

  SPANATTN_DEVICE void start_loads() {
    const TokenTensor& q = params_.q;
#pragma unroll 1
    for (int n = 0; n < T::kStages - 1; ++n) {
      load_tile(n);
      if (n == 0) {
        start_gather<T::kThreads>(shared_.stages[T::kStages - 1].q, q, {0, row_count()}, thread(), [&](int row) {
          return q.offset(piece_.sequence.batch, query_of(row), head_of(row));
        });
      }
      ptx::commit_copies();
    }
  }

  SPANATTN_DEVICE void load_tile(int n) {
    if (n >= tile_count()) return;
    Stage& stage = shared_.stages[n % T::kStages];
    const Interval keys = piece_.keys.slice(n * T::kTileKeys, T::kTileKeys);
    const Interval rows{0, keys.size()};
    if (params_.pages) {
      const PagedRows from{params_.pages, piece_.sequence.index, shared_.key_head,
                           shared_.first_slot + n * T::kTileKeys};
      const Pages::Place place = from.look_up<T::kThreads>(rows, thread());
      start_load<T::kThreads>(stage.k, params_.k, from, place, rows, thread());
      return start_load<T::kThreads>(stage.v, params_.v, from, place, rows, thread());
    }
    const auto rows_of = [&](const TokenTensor& tensor) {
      return TileRows{tensor, tensor.offset(piece_.sequence.batch, 0, shared_.key_head), keys.begin, rows};
    };
    start_load<T::kThreads>(stage.k, rows_of(params_.k), thread());
    start_load<T::kThreads>(stage.v, rows_of(params_.v), thread());
  }

  // Rows that do not exist repeat the last.
  SPANATTN_DEVICE void find_rows() {
    const plan::Sequence& sequence = piece_.sequence;
    const HeadTable& slopes = params_.changes.options.alibi_slopes;
    if (thread() >= plan::Decoding::kRows) return;
    const int row = lesser(thread(), row_count() - 1);
    const int query = query_of(row);
    const int first_key = piece_.keys.begin;
    const Interval seen = params_.decoding.band.within(sequence).touched_keys({query, query + 1}) & piece_.keys;
    shared_.rows[thread()] = {{seen.begin - first_key, seen.end - first_key},
                              (first_key - sequence.whole_keys.end) - (query - sequence.whole_queries.end),
                              slopes.rows > 0 ? slopes.at(sequence.index, head_of(row)) : 0};
  }

  // `first` counts in the tile, and `passed` in the piece.
  SPANATTN_DEVICE void step(const Stage& stage, int first, int passed) {
    Accumulator<kStepKeys> scores[1] = {};
    multiply<T::kElement, T::kHeadSize>(scores, left_of(q_), part(stage.k, first).right_transposed());

    const DecodedRow rows[] = {shared_.rows[first_row() + lane() / 4], shared_.rows[first_row() + lane() / 4 + 8]};
    const int own_key = passed + 2 * (lane() % 4);
    const auto key_of = [&](int bit) { return own_key + cuda::column_of(bit); };
    if (params_.changes.is_needed) {
      cuda::scale_and_cap(params_.changes, scores[0], [](int, const auto&) {});
      scores[0].for_each([&](float& score, int row, int bit) {
        score = fmaf(-rows[row].slope, fabsf(static_cast<float>(rows[row].distance + key_of(bit))), score);
      });
    }
    scores[0].for_each([&](float& score, int row, int bit) {
      if (key_of(bit) < rows[row].seen.begin || key_of(bit) >= rows[row].seen.end) score = -INFINITY;
    });
    const cuda::Rescale rescale = softmax_.follow(scores[0], params_.scale);
    if (rescale.is_needed) out_[0].scale_rows(rescale.factor);
    softmax_.add(softmax_.exponentiate(scores[0], params_.scale));
    cuda::Operand<kStepKeys> probabilities[1];
    scores[0].template round_into<T::kElement>(probabilities[0]);
    multiply<T::kElement, kStepKeys>(out_, left_of(probabilities), part(stage.v, first).right());
    if (params_.weight_excess.data != nullptr) softmax_.add_rounded(probabilities[0]);
  }

  SPANATTN_DEVICE void finish() {
    const cuda::RowTotals totals = softmax_.totals();
    out_[0].scale_rows(totals.inverse_sum);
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
    for (int row = thread() / kLanes; row < row_count(); row += T::kThreads / kLanes) {
      cuda::MergedPieces<T::kValueSize, kLanes> merged;
      merged.template merge<T::kWarps>(key_warps(), T::kValueSize, params_.scale,
                                       [&](int n) { return result((n * kWarpRows << row_shift_) + row); });
      if (piece_.split.count == 1) {
        merged.finish(params_, piece_.sequence.batch, query_of(row), head_of(row));
      } else {
        const int result_row = row / heads_.size() * params_.decoding.heads + head_of(row);
        merged.store(piece_row(params_.results, piece_.split.result(piece_.index), result_row), params_.results.width);
      }
    }
    __syncthreads();
  }

  template <class SomeTile>
  SPANATTN_DEVICE static TilePart<SomeTile> part(const SomeTile& tile, int row) {
    return {tile, row, 0, lane()};
  }

  SPANATTN_DEVICE int tile_count() const { return ceil_div(piece_.keys.size(), T::kTileKeys); }
  SPANATTN_DEVICE int query_of(int row) const { return piece_.sequence.queries.begin + row / heads_.size(); }
  SPANATTN_DEVICE int head_of(int row) const { return heads_.begin + row % heads_.size(); }
  SPANATTN_DEVICE int row_count() const { return piece_.sequence.queries.size() * heads_.size(); }
  SPANATTN_DEVICE int first_row() const { return (warp() & ((1 << row_shift_) - 1)) * kWarpRows; }
  SPANATTN_DEVICE int key_warps() const { return T::kWarps >> row_shift_; }
  // The widest head has no registers for what would be worked out once.
  SPANATTN_DEVICE static int thread() {
    return T::kValueSize > 128 ? ptx::thread_afresh() : static_cast<int>(threadIdx.x);
  }
  SPANATTN_DEVICE static int warp() { return thread() >> 5; }
  SPANATTN_DEVICE static int lane() { return thread() & (cuda::kWarpSize - 1); }

  const cuda::DecodeParams& params_;
  DecodeShared<T>& shared_;
  const plan::DecodingPiece& piece_;
  const Interval& heads_;
  // 2 to this power of the warps hold different rows.
  int row_shift_ = lesser((row_count() - 1) / kWarpRows, 2);

  cuda::Operand<T::kHeadSize> q_[1];
  Accumulator<T::kValueSize> out_[1] = {};
  cuda::RowSoftmax<T::kElement> softmax_;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 2) decode_attention(const __grid_constant__ cuda::DecodeParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<DecodeShared<T>*>(memory);
  const plan::Decoding& decoding = params.decoding;
  const int share = static_cast<int>(blockIdx.x) / decoding.packs();
  const int pack = static_cast<int>(blockIdx.x) % decoding.packs();
  if (threadIdx.x == 0) {
    shared.heads = decoding.heads_of(pack);
    shared.key_head = pack / decoding.packs_per_key_head();
  }
  ptx::await_previous_kernel();
  if (params.splits != nullptr && !decoding.has_fixed_cuts && pack == 0 && threadIdx.x == 0)
    params.splits[share].count = 0;

  WarpTeam warp;
  decoding.for_each_piece(params.schedule.plan, share, warp, [&](const plan::DecodingPiece& piece) {
    if (ptx::thread_afresh() == 0) {
      shared.piece = piece;
      shared.first_slot = params.pages.slot_of(piece.sequence, piece.keys.begin);
      if (params.splits != nullptr && shared.heads.begin == 0 && piece.index == 0)
        params.splits[piece.record] = piece.split;
    }
    __syncthreads();
    DecodedPiece<T>(params, shared).run();
  });
}

template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = DecodeTraits<kDtype, kConfig>;
  return Traits::template image<DecodeShared<Traits>>(decode_attention<Traits>,
                                                      cuda::launch_as_given<cuda::DecodeParams>);
}

}  // namespace spanattn::sm80

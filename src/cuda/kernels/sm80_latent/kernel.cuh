// The kernel for wide heads. Four warps share 16 rows: each holds a quarter of their queries' and their output's
// columns.
//
// They add their parts of the scores through shared memory, and each takes the same softmax. Q so needs no room there,
// which leaves 99 KB enough for two buffers: two tiles in turn if they hold V too, and otherwise K and V.
#pragma once

#include "cuda/kernels/sm80_latent/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/row_tiles.cuh"
#include "cuda/tile/latent_rows.cuh"
#include "cuda/tile/mma_tiles.cuh"
#include "cuda/tile/stored_rows.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const LatentConfig& kConfig>
struct LatentTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = LatentConfig::kTileKeys;
  static constexpr bool kWalksShares = true, kWalksTickets = true, kWalksLists = true;
  static constexpr bool kWalksRows = false, kHasScales = true, kHasPatterns = true;
};

template <class T>
struct LatentShared {
  SwizzledTile<T::kTileKeys, T::kHeadSize> buffers[2];  // the second has Q, on its way to registers
  float4 scores[T::kTileKeys / 8][LatentConfig::kThreads];
  cuda::BlockJobs<T> jobs;
};

template <class T>
class LatentWarp {
 public:
  SPANATTN_DEVICE LatentWarp(const cuda::MixedParams& params, LatentShared<T>& shared)
      : params_(params), shared_(shared), job_(shared.jobs.current) {}

  SPANATTN_DEVICE void run() {
    rows_.start();
    if (job_.item.tile_count > 0) attend();
    rows_.finish(params_, job_, first_row(), share() * kColumns);
  }

 private:
  static constexpr int kShares = LatentConfig::kColumnShares;
  static constexpr int kColumns = T::kValueSize / kShares;
  static constexpr int kDepth = T::kHeadSize / kShares;
  using Rows = cuda::GatheredRows<LatentConfig::kThreads, T::kTileKeys>;
  using Tile = SwizzledTile<T::kTileKeys, T::kHeadSize>;
  using Scores = Accumulator<T::kTileKeys>;
  static_assert(LatentConfig::kRows == T::kTileKeys);

  SPANATTN_DEVICE void attend() {
    const bool shares_values = params_.stored.values_are_in_keys;
    cuda::TileCursor<T> cursor;
    cuda::RowTile tile = cursor.tile(job_, 0);
    Pages::Place place = find(tile);
    load(0, place, params_.k);
    load_queries();
#pragma unroll 1
    for (int n = 0; n < job_.item.tile_count; ++n) {
      const bool has_next = n + 1 < job_.item.tile_count;
      const plan::CellBits visible = cuda::visible_cells<T>(params_, job_, tile, first_row());
      const Pages::Place own = place;
      if (has_next) place = find(tile = cursor.tile(job_, n + 1));
      const int keys = shares_values ? n % 2 : 0;
      ptx::await_copies();
      __syncthreads();
      if (has_next || !shares_values)
        load(1 - keys, shares_values ? place : own, shares_values ? params_.k : params_.v);
      store_own_scores(shared_.buffers[keys]);
      if (!shares_values) ptx::await_copies();
      __syncthreads();
      if (has_next && !shares_values) load(0, place, params_.k);

      Scores scores = summed_scores();
      rows_.apply(rows_.exponentiate(params_, job_, scores, visible));
      cuda::Operand<T::kTileKeys> probabilities[1];
      rows_.round(params_, scores, probabilities[0]);
      const TilePart<Tile> values{shared_.buffers[shares_values ? keys : 1], 0, share() * kColumns / 16, lane()};
      multiply<T::kElement, T::kTileKeys>(reinterpret_cast<Accumulator<kColumns>(&)[1]>(rows_.out),
                                          left_of(probabilities), values.right());
    }
  }

  SPANATTN_DEVICE Pages::Place find(cuda::RowTile tile) const {
    return cuda::place_of(params_, job_, cuda::key_in<T>(params_, job_, tile, Rows::own_row(thread())));
  }

  SPANATTN_DEVICE void load(int buffer, Pages::Place place, const TokenTensor& tensor) const {
    const auto nothing = [](int) {};
    cuda::load_stored<T::kElement>(Rows{place, job_.key_head, thread()}, shared_.buffers[buffer], params_.stored.format,
                                   tensor, params_.v, nothing, nothing);
  }

  SPANATTN_DEVICE void load_queries() {
    const int row = Rows::own_row(thread());
    const Rows rows{{row < job_.rows ? job_.item.sequence.batch : -1, job_.query_of(row)}, job_.head_of(row), thread()};
    rows.template copy_panels<0, Tile::kPanels>(shared_.buffers[1], params_.q.size, rows.vectors(params_.q));
    ptx::await_copies();
    __syncthreads();
    const auto queries = TilePart<Tile, kShares>{shared_.buffers[1], first_row(), share(), lane()}.left();
    unrolled<kDepth / 16>([&](int deep) { queries(q_[0].steps[deep], 0, deep); });
  }

  SPANATTN_DEVICE void store_own_scores(const Tile& keys) const {
    Scores own[1] = {};
    multiply<T::kElement, kDepth>(own, left_of(q_),
                                  TilePart<Tile, kShares>{keys, 0, share(), lane()}.right_transposed());
    unrolled<T::kTileKeys / 8>([&](int n) {
      const float* values = own[0].values + 4 * n;
      shared_.scores[n][thread()] = {values[0], values[1], values[2], values[3]};
    });
  }

  SPANATTN_DEVICE Scores summed_scores() const {
    Scores sum{};
    const int first = first_row() / kWarpRows * kShares * cuda::kWarpSize + lane();
    unrolled<kShares * T::kTileKeys / 8>([&](int n) {
      const float4 part = shared_.scores[n / kShares][first + n % kShares * cuda::kWarpSize];
      float* values = sum.values + 4 * (n / kShares);
      values[0] += part.x, values[1] += part.y, values[2] += part.z, values[3] += part.w;
    });
    return sum;
  }

  SPANATTN_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  SPANATTN_DEVICE static int lane() { return thread() % cuda::kWarpSize; }
  SPANATTN_DEVICE static int share() { return thread() / cuda::kWarpSize % kShares; }
  SPANATTN_DEVICE static int first_row() { return thread() / cuda::kWarpSize / kShares * kWarpRows; }

  const cuda::MixedParams& params_;
  LatentShared<T>& shared_;
  const cuda::RowJob& job_;
  cuda::Operand<kDepth> q_[1];
  cuda::LatentRows<T::kElement, kColumns> rows_;
};

template <class T>
__global__ void __launch_bounds__(LatentConfig::kThreads, 1)
    latent_attention(const __grid_constant__ cuda::MixedParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<LatentShared<T>*>(memory);
  ptx::await_previous_kernel();
  shared.jobs.run_each(params, [] {}, [&] { LatentWarp<T>(params, shared).run(); });
}

template <spanattn_dtype kDtype, const LatentConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = LatentTraits<kDtype, kConfig>;
  return Traits::template image<LatentShared<Traits>>(latent_attention<Traits>,
                                                      cuda::launch_as_given<cuda::MixedParams>);
}

}  // namespace spanattn::sm80

// A backward kernel's shared memory, and how its warps divide each product.
#pragma once

#include "cuda/kernels/sm80_backward/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/sm80_jobs.cuh"
#include "cuda/tile/query_numbers.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
struct BackwardTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kBlockKeys = kConfig.block_keys;
  static constexpr int kTileQueries = kConfig.tile_queries;
  static constexpr int kQueryStages = kConfig.query_stages;
  static constexpr int kWarps = kConfig.warps;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr float kProbabilityUnit = cuda::probability_unit(kDtype);
  using Job = sm80::Job<kTileQueries, plan::kTilesPerWord + 3>;  // the tile before is still in use

  // The first half of the warps have dV, and the second dK. A pair is one of each, with the same keys.
  static constexpr int kPairs = kWarps / 2;
  static constexpr int kKeyFragments = kBlockKeys / kPairs / kWarpRows;
  // All share dQ, in the squarest parts.
  static constexpr int kDqColumnParts = kConfig.head_size < 128 ? 2 : kPairs;
  static constexpr int kDqQueries = kTileQueries * kDqColumnParts / kWarps;
  static constexpr int kDsStep = kTileQueries / 16;  // where dS starts among the weights

  SPANATTN_DEVICE static int warp() { return static_cast<int>(threadIdx.x / cuda::kWarpSize); }
  SPANATTN_DEVICE static bool has_dv() { return warp() < kPairs; }
  SPANATTN_DEVICE static int first_key(int fragment = 0) {
    return (warp() % kPairs * kKeyFragments + fragment) * kWarpRows;
  }
};

template <class T>
struct QueryStage {
  SwizzledTile<T::kTileQueries, T::kHeadSize> q;
  SwizzledTile<T::kTileQueries, T::kValueSize> dout;
  cuda::QueryNumbers<T::kTileQueries> offset, delta;  // see cuda::RowStatistics
};

template <class T>
struct BackwardShared {
  SwizzledTile<T::kBlockKeys, T::kHeadSize> k;  // and at a ticket's end dK, as v holds dV
  SwizzledTile<T::kBlockKeys, T::kValueSize> v;
  SwizzledTile<T::kBlockKeys, 2 * T::kTileQueries> weights;  // P, and to its right dS, both transposed
  QueryStage<T> stages[T::kQueryStages];
  float peaks[T::kTileQueries];  // of the last tile loaded, only to learn whether there are any
  typename T::Job job;
  int64_t q_offset, dout_offset, row_offset;  // of the job's batch row and head

  // Each counts the block's steps. At the first, the warps with dV arrive once they have written P, and the others once
  // they have read the last dS. At the second, those others arrive once they have written dS.
  ptx::SplitBarrier has_probabilities, has_ds;
  uint32_t steps_before, steps_after;  // the job

  // By one thread.
  SPANATTN_DEVICE void init() {
    has_probabilities.init(T::kThreads);
    has_ds.init(T::kThreads / 2);
    steps_after = 0;
  }
};

template <int kStride = 1, class Tile>
SPANATTN_DEVICE TilePart<Tile, kStride> part_of(const Tile& tile, int first_row, int first_step = 0) {
  return {tile, first_row, first_step, WarpTeam::member()};
}

}  // namespace spanattn::sm80

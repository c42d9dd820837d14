// A backward kernel's shared memory, and how its warps divide each product.
#pragma once

#include "cuda/common/query_numbers.cuh"
#include "cuda/sm80/backward/config.hpp"
#include "cuda/sm80/jobs.cuh"

namespace spanattn::sm80 {

// A configuration as constants that device code can read.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
struct BackwardTraits {
  static constexpr Element kElement = cuda::element_of(kDtype);
  static constexpr bool kIsGeneral = kConfig.is_general;
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kValueSize = kConfig.value_size;
  static constexpr int kBlockKeys = kConfig.block_keys;
  static constexpr int kTileQueries = kConfig.tile_queries;
  static constexpr int kQueryStages = kConfig.query_stages;
  static constexpr int kWarps = kConfig.warps;
  static constexpr int kThreads = kWarps * cuda::kWarpSize;
  using Job = sm80::Job<kTileQueries, plan::kTilesPerWord + 2>;

  // The warps form two halves of kRanks. For the scores a rank has some keys, and a half some queries; for dK and dV,
  // some keys and some columns; for dQ, some columns and some queries.
  static constexpr int kRanks = kWarps / 2;
  static constexpr int kKeyFragments = kBlockKeys / kRanks / kWarpRows;
  static constexpr int kHalfQueries = kTileQueries / 2;

  SPANATTN_DEVICE static int warp() { return static_cast<int>(threadIdx.x / cuda::kWarpSize); }
  SPANATTN_DEVICE static int rank() { return warp() % kRanks; }
  SPANATTN_DEVICE static int half() { return warp() / kRanks; }
  SPANATTN_DEVICE static int first_key(int fragment = 0) { return (rank() * kKeyFragments + fragment) * kWarpRows; }
  SPANATTN_DEVICE static int first_query() { return half() * kHalfQueries; }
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
};

template <int kStride = 1, class Tile>
SPANATTN_DEVICE TilePart<Tile, kStride> part_of(const Tile& tile, int first_row, int first_step = 0) {
  return {tile, first_row, first_step, WarpTeam::rank()};
}

}  // namespace spanattn::sm80

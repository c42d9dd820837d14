// A backward kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/sm90/backward/params.hpp"
#include "cuda/sm90/jobs.cuh"
#include "cuda/sm90/tiles.cuh"

namespace spanattn::sm90 {

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
struct BackwardTraits {
  static constexpr Element kElement = kDtype == SPANATTN_BFLOAT16 ? Element::kBfloat16 : Element::kFloat16;
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kQueryStages = kConfig.query_stages;
  static constexpr int kBlockKeys = BackwardConfig::kBlockKeys;
  static constexpr int kTileQueries = BackwardConfig::kTileQueries;
  static constexpr int kGroups = BackwardConfig::kGroups;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr int kLoaders = 2;
  static constexpr int kBlocks = 1;
  static constexpr int kSlopeStages = 2;

  SPANATTN_DEVICE static int block_rank() { return 0; }
  // Like a sequence's last queries, its last keys fill the end of their tile; this many rows of zeros come first.
  SPANATTN_DEVICE static int empty_rows(const plan::WorkItem& item) { return kBlockKeys - item.region.queries.size(); }
};

// What comes with a tile of queries; see cuda::RowStatistics.
template <int kQueries>
struct alignas(16) QueryTileNotes {
  float offset[kQueries];
  float delta[kQueries];
  float peak[kQueries];
  plan::TileVisit visit;
  const cuda::RowStatistics* statistics;  // of the tile's first query; null after the last tile
  int has_peaks;
};

template <class T>
struct BackwardShared {
  SharedTile<T::kBlockKeys, T::kHeadSize> k, v;
  SharedTile<T::kTileQueries, T::kHeadSize> q[T::kQueryStages], dout[T::kQueryStages];
  SharedTile<T::kBlockKeys, T::kTileQueries> slopes[T::kSlopeStages];             // dS, transposed
  alignas(16) float dq[T::kConsumerWarps][kWarpRows][T::kHeadSize / T::kGroups];  // each warp's own
  QueryTileNotes<T::kTileQueries> notes[T::kQueryStages];

  // All are emptied by all consumer warps.
  Channel<1> key_channel;                  // k and v, from their loader; counts tickets
  Channel<T::kQueryStages> query_channel;  // q, dout and notes, from the statistics' warp
  Channel<T::kSlopeStages> slope_channel;  // from all consumer warps
  // To the statistics' warp: from the loader of q and dout, and from the TMA.
  ptx::Barrier slot_taken[T::kQueryStages];
  ptx::Barrier slot_loaded[T::kQueryStages];
  JobQueue<T> jobs;

  SPANATTN_DEVICE void init() {
    key_channel.init(T::kConsumerWarps, 2);
    query_channel.init(T::kConsumerWarps);
    for (ptx::Barrier& barrier : slot_loaded) barrier.init(2);
    for (ptx::Barrier& barrier : slot_taken) barrier.init(1);
    slope_channel.init(T::kConsumerWarps, T::kConsumerWarps);
    jobs.init();
  }
};

}  // namespace spanattn::sm90

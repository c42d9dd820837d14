// A backward kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/common/fragment_options.cuh"
#include "cuda/sm90/backward/params.hpp"
#include "cuda/sm90/jobs.cuh"
#include "cuda/sm90/tiles.cuh"

namespace spanattn::sm90 {

// A configuration as constants that device code can read.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
struct BackwardTraits {
  static constexpr Element kElement = element_of(kDtype);
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kValueSize = kConfig.value_size;
  static constexpr bool kIsGeneral = kConfig.is_general;
  static constexpr bool kSharesKeys = kConfig.shares_keys;
  static constexpr int kBlockKeys = kConfig.block_keys();
  static constexpr int kTileQueries = kConfig.tile_queries;
  static constexpr int kQueryStages = kConfig.query_stages;
  static constexpr int kDqSlabs = kConfig.dq_slabs;
  static constexpr int kGroups = BackwardConfig::kGroups;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr int kLoaders = 2;
  static constexpr int kJobSlots = 3;
  static constexpr int kBlocks = 1;
  static constexpr int kSlopeStages = 2;

  // A warpgroup's columns of each gradient. The two split dQ by its queries if those make two warpgroups' rows.
  using DkColumns = ColumnShare<kHeadSize, kSharesKeys ? kGroups : 1>;
  using DvColumns = ColumnShare<kValueSize, kSharesKeys ? kGroups : 1>;
  using DqColumns = ColumnShare<kHeadSize, kGroups * kGroupRows / kTileQueries>;

  SPANATTN_DEVICE static int block_rank() { return 0; }
  // Like a sequence's last queries, its last keys fill the end of their tile; this many rows of zeros come first.
  SPANATTN_DEVICE static int empty_rows(const plan::WorkItem& item) { return kBlockKeys - item.region.queries.size(); }
};

// One number for each query of a tile, laid out so that a thread reads four of its own at once.
template <int kQueries>
struct QueryNumbers {
  float4 of[kQueries / 4];

  SPANATTN_DEVICE void set(int query, float value) {
    reinterpret_cast<float*>(of)[cuda::position_among_sixteen(query)] = value;
  }

  // Calls `visit(n, the number of accumulator n's query)`.
  template <class Visit>
  SPANATTN_DEVICE void for_each(const Visit& visit) const {
    const float4* first = of + ptx::lane_afresh() % 4;
#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step) {
      const float4 own = first[4 * step];
      const float numbers[] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int n = 0; n < 8; ++n) visit(8 * step + n, numbers[n / 4 * 2 + n % 2]);
    }
  }
};

// What comes with a tile of queries; see cuda::RowStatistics.
template <int kQueries>
struct QueryTileNotes {
  QueryNumbers<kQueries> offset, delta, peak;
  [[no_unique_address]] plan::TileVisit visit;  // the rest lies in its padding: kBackward128 has no byte to spare
  int has_peaks;
  const cuda::RowStatistics* statistics;  // of the tile's first query; null after the last tile
};

// Where a tile's dQ goes. It is needed a step later than the notes, so it has a longer ring.
struct alignas(16) DqTarget {
  static constexpr int kRing = 4;

  float* sums;      // the first slab's, of the tile's first row
  int first_query;  // that the tile really holds
  int empty_rows;   // before that
};

// A warp's way out for its 16 rows of dQ, and at a ticket's end for dK and dV.
template <int kSlabs>
union WarpBuffer {
  float dq[kSlabs][kWarpRows][cuda::QueryRows::kSlabColumns];
  SharedTile<kWarpRows, kPanelColumns> panel;
  cuda::SoftcapSlopes<kGroupRows> softcap_slopes;
};

template <class T>
struct BackwardShared {
  SharedTile<T::kBlockKeys, T::kHeadSize> k;
  SharedTile<T::kBlockKeys, T::kValueSize> v;
  SharedTile<T::kTileQueries, T::kHeadSize> q[T::kQueryStages];
  SharedTile<T::kTileQueries, T::kValueSize> dout[T::kQueryStages];
  SharedTile<T::kBlockKeys, T::kTileQueries> slopes[T::kSlopeStages];  // dS, transposed
  WarpBuffer<T::kDqSlabs> buffers[T::kConsumerWarps];
  QueryTileNotes<T::kTileQueries> notes[T::kQueryStages];
  DqTarget dq_targets[DqTarget::kRing];  // filled with the notes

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

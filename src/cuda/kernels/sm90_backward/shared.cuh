// A backward kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/kernels/sm90_backward/params.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/channel.cuh"
#include "cuda/pipeline/side_passes.cuh"
#include "cuda/pipeline/tickets.cuh"
#include "cuda/tile/query_numbers.cuh"
#include "cuda/tile/softcap.cuh"
#include "cuda/tile/wgmma_tiles.cuh"

namespace spanattn::sm90 {

using cuda::ListedJob;

template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
struct BackwardTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr float kProbabilityUnit = cuda::probability_unit(kDtype);
  static constexpr bool kIsGeneral = kConfig.is_general;  // in place of the row's
  static constexpr bool kAddsSoftcap = kConfig.sole_option == SoleOption::kSoftcap;
  static constexpr bool kAddsDropout = kConfig.sole_option == SoleOption::kDropout;
  static constexpr bool kIsLean = !kConfig.row().is_general;
  static constexpr bool kSharesKeys = kConfig.shares_keys;
  static constexpr bool kSplitsRoles = kConfig.splits_roles;
  static constexpr int kBlockKeys = kConfig.block_keys();
  static constexpr int kTileQueries = kConfig.tile_queries;
  static constexpr int kQueryStages = kConfig.query_stages;
  static constexpr int kDqSlabs = kConfig.dq_slabs;
  static constexpr int kGroups = BackwardConfig::kGroups;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr int kJobStages = 3;
  static constexpr int kDsStages = 2;
  static constexpr bool kHasSidePasses = kConfig.row().has_side_passes;
  static constexpr bool kCanSweep = kConfig.row().can_sweep;
  static constexpr bool kCanCut = kConfig.row().can_cut;

  // A warpgroup's columns of each gradient. The two split dQ by its queries if those make two warpgroups' rows.
  using DkColumns = ColumnShare<kConfig.head_size, kSharesKeys ? kGroups : 1>;
  using DvColumns = ColumnShare<kConfig.value_size, kSharesKeys ? kGroups : 1>;
  using DqColumns = ColumnShare<kConfig.head_size, kGroups * kGroupRows / kTileQueries>;

  static constexpr int kSumColumns = kConfig.dq_layout == DqLayout::kSixteens ? 16 : 32;  // of a slab of the sums
  // The slabs of a share that the buffers have no room for.
  static constexpr int kDirectSlabs = DqColumns::kCount / cuda::QueryRows::kSlabColumns - kDqSlabs;

  SPANATTN_DEVICE static int first_dq_row(int warp) { return warp * kWarpRows & (kTileQueries - 1); }
  // Like a sequence's last queries, its last keys fill the end of their tile; this many rows of zeros come first.
  SPANATTN_DEVICE static int empty_rows(const plan::WorkItem& item) { return kBlockKeys - item.region.queries.size(); }
  SPANATTN_DEVICE static cuda::Unit unit_of(const BackwardParams& params, const plan::WorkItem& item) {
    return {params, item.row - item.ordinal, item.head};
  }
};

// Its own members lie in the base's padding: kBackward128 has no byte to spare. nvcc 12.4 cannot do that with
// [[no_unique_address]].
struct QueryTileVisit : plan::TileVisit {
  uint32_t flags;
  const cuda::RowStatistics* statistics;  // of the tile's first query; null after the last tile
};
static_assert(sizeof(QueryTileVisit) == sizeof(plan::TileVisit));

// What comes with a tile of queries; see cuda::RowStatistics.
template <int kQueries>
struct QueryTileNotes {
  // One word tells a consumer all that it needs of most tiles: each read waits behind the tensor cores'.
  static constexpr uint32_t kIsMasked = 1;
  static constexpr uint32_t kHasPeaks = 2;

  cuda::QueryNumbers<kQueries> offset, delta, peak;
  QueryTileVisit visit;
};

// A warp's 16 rows of a slab of dQ on their way out. At other times the warp has other uses for the first slab.
union WarpBuffer {
  float dq[kWarpRows * cuda::QueryRows::kSlabColumns];  // laid out as the sums of 16 queries would be
  SharedTile<kWarpRows, kPanelColumns> panel;           // of dK or dV
  cuda::SoftcapDerivatives<kGroupRows> softcap_derivatives;
};

template <class T>
struct BackwardShared {
  SharedTile<T::kBlockKeys, T::kHeadSize> k;
  SharedTile<T::kBlockKeys, T::kValueSize> v;
  SharedTile<T::kTileQueries, T::kHeadSize> q[T::kQueryStages];
  SharedTile<T::kTileQueries, T::kValueSize> dout[T::kQueryStages];
  SharedTile<T::kBlockKeys, T::kTileQueries> ds[T::kDsStages];  // dS, transposed
  WarpBuffer buffers[T::kDqSlabs][T::kConsumerWarps];
  QueryTileNotes<T::kTileQueries> notes[T::kQueryStages];

  // These three are emptied by all consumer warps.
  Channel<1> key_channel;                  // k and v, from the loader; counts tickets
  Channel<T::kQueryStages> query_channel;  // q, dout and notes, from the statistics' warp
  Channel<T::kDsStages> ds_channel;        // from all consumer warps
  // To the statistics' warp: from the loader, and from the TMA once q and dout have landed.
  ptx::Barrier stage_taken[T::kQueryStages];
  ptx::Barrier stage_loaded[T::kQueryStages];
  Channel<1> dq_channels[T::kGroups];  // the buffers, from a warpgroup to its adder
  Interval dq_paddings[T::kGroups];    // travel with them
  Channel<T::kJobStages> job_channel;  // from the loader to the consumer warps and the adders
  ListedJob jobs[T::kJobStages];

  SPANATTN_DEVICE void init() {
    key_channel.init(T::kConsumerWarps, 2);
    query_channel.init(T::kConsumerWarps);
    for (ptx::Barrier& barrier : stage_loaded) barrier.init(2);
    for (ptx::Barrier& barrier : stage_taken) barrier.init(1);
    ds_channel.init(T::kConsumerWarps, T::kConsumerWarps);
    for (Channel<1>& channel : dq_channels) channel.init(1, 4);
    job_channel.init(T::kConsumerWarps + T::kGroups);
  }

  SPANATTN_DEVICE ListedJob& job(uint32_t count) { return jobs[job_channel.stage(count)]; }

  // By a whole warp. False if the block is to stop instead.
  SPANATTN_DEVICE bool await_job(uint32_t count) {
    job_channel.await(count);
    return WarpTeam::uniform(job(count).stops) == 0;
  }
};

}  // namespace spanattn::sm90

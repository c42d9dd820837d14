// A forward kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/kernels/sm90_forward/params.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/sm90_jobs.cuh"
#include "cuda/tile/row_totals.cuh"
#include "cuda/tile/wgmma_output.cuh"

namespace spanattn::sm90 {

template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
struct ForwardTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr bool kHasPatterns = kConfig.has_patterns;
  static constexpr SoleOption kSoleOption = kConfig.sole_option;
  static constexpr bool kMayDrop = kConfig.row().options.has("dropout_p");
  static constexpr int kGroups = kConfig.groups;
  static constexpr int kBlocks = kConfig.blocks;
  static constexpr int kKeyStages = kConfig.key_stages;
  static constexpr int kValueStages = kConfig.value_stages;
  static constexpr int kOutPanels = kConfig.out_panels;
  static constexpr bool kQInRegisters = kConfig.q_in_registers;
  static constexpr bool kChainsJobs = kConfig.chains_jobs;
  // Keeps K until a tile's exponentials are known to fit, which spares it the scores' maxima.
  static constexpr bool kRedoesTiles = !kConfig.is_general;
  static constexpr bool kHoldsBackWait = kConfig.holds_back_wait;
  static constexpr Turns kTurns = kConfig.turns;
  static constexpr int kBlockQueries = kConfig.block_queries();
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr bool kPacksHeads = kConfig.tile().queries == plan::PackedHeads::kRows;
  static constexpr int kLoaders = 3;
  // A job stays until its rows are stored, which is after the next has begun, when the loaders want a third.
  static constexpr int kJobStages = 4;
  static_assert(kTileKeys <= plan::kMaxFragmentColumns && kConsumerWarps * kBlocks <= 32);
  static_assert(!(kConfig.is_general && kChainsJobs));

  SPANATTN_DEVICE static int block_in_cluster() { return static_cast<int>(blockIdx.x % kBlocks); }
  SPANATTN_DEVICE static Interval block_rows(const plan::WorkItem& item) {
    return item.region.queries.slice(block_in_cluster() * kBlockQueries, kBlockQueries);
  }
};

template <class T>
struct ForwardShared {
  SharedTile<T::kBlockQueries, T::kHeadSize> q;
  SharedTile<T::kTileKeys, T::kHeadSize> k[T::kKeyStages];
  SharedTile<T::kTileKeys, T::kValueSize> v[T::kValueStages];
  OutTile<T> out[T::kOutPanels > 0 ? T::kConsumerWarps : 1];
  // Of a job that ends in a handover, for want of registers. The four lanes that share two rows all write the same.
  alignas(16) cuda::RowTotals totals[T::kChainsJobs ? T::kConsumerWarps : 1][kWarpRows / 2];

  plan::TileVisit visits[T::kKeyStages];  // travel with k
  // Each is filled by its loader and the TMA, and emptied by all consumer warps. V's loader reads the visits too.
  Channel<1> q_channel;  // counts the jobs that have tiles
  Channel<T::kKeyStages, T::kBlocks> k_channel;
  Channel<T::kValueStages, T::kBlocks> v_channel;
  JobQueue<T> jobs;

  SPANATTN_DEVICE void init() {
    q_channel.init(T::kConsumerWarps);
    k_channel.init(T::kConsumerWarps, /*writers=*/1, /*own_readers=*/1);
    v_channel.init(T::kConsumerWarps);
    jobs.init();
  }
};

}  // namespace spanattn::sm90

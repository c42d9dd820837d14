// An 8-bit kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/kernels/sm90_eight_bit/params.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/sm90_jobs.cuh"
#include "cuda/tile/wgmma_output.cuh"

namespace spanattn::sm90 {

template <spanattn_dtype kDtype, const EightBitConfig& kConfig>
struct EightBitTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kGroups = kConfig.groups;
  static constexpr int kBlocks = kConfig.blocks;
  static constexpr int kStages = kConfig.stages;
  static constexpr bool kTakesTurns = kConfig.takes_turns;
  static constexpr int kBlockQueries = kGroups * kGroupRows;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kOutPanels = kConfig.value_size / kPanelColumns;
  static constexpr bool kPacksHeads = kConfig.row().tile.queries == plan::PackedHeads::kRows;
  static constexpr int kLoaders = 2;
  static constexpr int kJobStages = 4;
  using Record = cuda::QuantisedRecord<kConfig.head_size>;
  using Statistics = cuda::ChannelStatistics<kConfig.head_size>;

  SPANATTN_DEVICE static int block_in_cluster() { return static_cast<int>(blockIdx.x % kBlocks); }
  SPANATTN_DEVICE static Interval block_rows(const plan::WorkItem& item) {
    return item.region.queries.slice(block_in_cluster() * kBlockQueries, kBlockQueries);
  }
};

// The swizzle repeats every 1,024 bytes, so K starts on such a boundary.
template <class T>
struct alignas(1024) RecordStage {
  plan::TileVisit visit;
  alignas(128) std::byte unused[1024 - 128 - offsetof(typename T::Record, k)];
  typename T::Record record;
  uint32_t ones[8 * cuda::kRecordKeys / 4];  // eight more rows of V, by which its product sums the weights
};

template <class T>
struct EightBitShared {
  SharedTile<T::kBlockQueries, T::kHeadSize> q;
  alignas(1024) int8_t quantised_q[T::kBlockQueries * T::kHeadSize];
  RecordStage<T> stages[T::kStages];
  OutTile<T> out[T::kConsumerWarps];
  // They come with q, and stay until the job's end. The job after the next loads only once all have begun the next.
  typename T::Statistics statistics[2];
  float mean_scores[T::kBlockQueries];  // each query times the keys' mean, for want of registers

  // Each is filled by its loader and the TMA, and emptied by all consumer warps.
  Channel<1> q_channel;  // counts the jobs that have tiles
  Channel<T::kStages, T::kBlocks> record_channel;
  JobQueue<T> jobs;

  // By all threads.
  SPANATTN_DEVICE void init() {
    for (RecordStage<T>& stage : stages) {
      if (threadIdx.x < sizeof(stage.ones) / 4) stage.ones[threadIdx.x] = cuda::kFourE4m3Ones;
    }
    ptx::fence_async_proxy();
    if (threadIdx.x != 0) return;
    q_channel.init(T::kConsumerWarps, /*writers=*/2);
    record_channel.init(T::kConsumerWarps);
    jobs.init();
    ptx::fence_barrier_init();
  }
};

}  // namespace spanattn::sm90

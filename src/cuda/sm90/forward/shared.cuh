// A forward kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/sm90/channel.cuh"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/tiles.cuh"

namespace spanattn::sm90 {

// A configuration as constants that device code can read.
template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
struct ForwardTraits {
  static constexpr Element kElement = kDtype == SPANATTN_BFLOAT16 ? Element::kBfloat16 : Element::kFloat16;
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kValueSize = kConfig.value_size;
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kGroups = kConfig.groups;
  static constexpr int kBlocks = kConfig.blocks;
  static constexpr int kKeyStages = kConfig.key_stages;
  static constexpr int kValueStages = kConfig.value_stages;
  static constexpr int kOutPanels = kConfig.out_panels;
  static constexpr bool kQInRegisters = kConfig.q_in_registers;
  static constexpr bool kChainsJobs = kConfig.chains_jobs;
  static constexpr Turns kTurns = kConfig.turns;
  static constexpr int kBlockQueries = kConfig.block_queries();
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kConsumerWarps = 4 * kGroups;
  static_assert(kTileKeys <= plan::kMaxFragmentColumns && kConsumerWarps * kBlocks <= 32);

  SPANATTN_DEVICE static int block_rank() { return static_cast<int>(blockIdx.x % kBlocks); }
  SPANATTN_DEVICE static Interval block_rows(const plan::WorkItem& item) {
    return item.region.queries.slice(block_rank() * kBlockQueries, kBlockQueries);
  }
};

struct Job {
  enum Kind : int { kFirstTry, kCareful, kStop };

  plan::WorkItem item;
  Kind kind = kFirstTry;
  uint32_t warps = ~0U;  // the cluster's consumer warps that are to store their rows
};

// Jobs, from the first block's scheduler to every loader and consumer warp of the cluster.
template <class T>
class JobQueue {
 public:
  // A job stays until its rows are stored, which is after the next has begun, when the loaders want a third.
  static constexpr int kSlots = 4;
  static constexpr int kLoaders = 3;

  SPANATTN_DEVICE void init() {
    channel_.init(T::kConsumerWarps + kLoaders);
    wanted_.init(1);
    for (uint32_t& failed : failed_warps_) failed = 0;
  }

  // The readers' side.
  SPANATTN_DEVICE const Job& await(uint32_t count) const {
    channel_.filled[slot(count)].template wait<kIsCluster>(channel_.parity(count));
    return (*this)[count];
  }
  SPANATTN_DEVICE const Job& operator[](uint32_t count) const { return jobs_[slot(count)]; }
  SPANATTN_DEVICE void want_next() { wanted_.arrive_if(T::block_rank() == 0); }

  SPANATTN_DEVICE void report_failure(uint32_t count, int cluster_warp) {
    uint32_t* failed = &failed_warps_[slot(count)];
    atomicOr(kIsCluster ? ptx::in_block(failed, 0) : failed, 1U << cluster_warp);
    if constexpr (kIsCluster) ptx::fence_cluster();
  }

  // `is_speaker` holds in one thread of each reading warp.
  SPANATTN_DEVICE void release(uint32_t count, bool is_speaker) {
    if constexpr (kIsCluster) {
      channel_.emptied[slot(count)].arrive_at_if(0, is_speaker);
    } else {
      channel_.emptied[slot(count)].arrive_if(is_speaker);
    }
  }

  // The scheduler's side.
  SPANATTN_DEVICE void await_want_after(uint32_t count) const { wanted_.wait(count % 2); }

  // Waits until all have released a job, and returns the warps that failed at it.
  SPANATTN_DEVICE uint32_t retire(uint32_t count) {
    channel_.emptied[slot(count)].template wait<kIsCluster>(channel_.parity(count));
    const uint32_t failed = failed_warps_[slot(count)];
    failed_warps_[slot(count)] = 0;
    return failed;
  }

  SPANATTN_DEVICE void publish(uint32_t count, const Job& job) {
    jobs_[slot(count)] = job;
    if constexpr (kIsCluster) {
      for (int block = 1; block < T::kBlocks; ++block) *ptx::in_block(&jobs_[slot(count)], block) = job;
      ptx::fence_cluster();
      for (int block = 1; block < T::kBlocks; ++block) channel_.filled[slot(count)].arrive_at_if(block, true);
    }
    channel_.filled[slot(count)].arrive_if(true);
  }

 private:
  static constexpr bool kIsCluster = T::kBlocks > 1;
  SPANATTN_DEVICE static uint32_t slot(uint32_t count) { return count % kSlots; }

  Job jobs_[kSlots];
  uint32_t failed_warps_[kSlots];
  Channel<kSlots, T::kBlocks> channel_;
  ptx::Barrier wanted_;  // from the first block's key loader, as it nears a job's end
};

template <class T>
struct ForwardShared {
  using OutTile = SharedTile<kWarpRows, greater(T::kOutPanels, 1) * kPanelColumns>;

  SharedTile<T::kBlockQueries, T::kHeadSize> q;
  SharedTile<T::kTileKeys, T::kHeadSize> k[T::kKeyStages];
  SharedTile<T::kTileKeys, T::kValueSize> v[T::kValueStages];
  OutTile out[T::kOutPanels > 0 ? T::kConsumerWarps : 1];

  plan::TileVisit visits[T::kKeyStages];  // travel with k
  // Each is filled by its loader and the TMA, and emptied by all consumer warps.
  Channel<1> q_channel;  // counts the jobs that have tiles
  Channel<T::kKeyStages, T::kBlocks> k_channel;
  Channel<T::kValueStages, T::kBlocks> v_channel;
  JobQueue<T> jobs;

  SPANATTN_DEVICE void init() {
    q_channel.init(T::kConsumerWarps);
    k_channel.init(T::kConsumerWarps);
    v_channel.init(T::kConsumerWarps);
    jobs.init();
  }
};

}  // namespace spanattn::sm90

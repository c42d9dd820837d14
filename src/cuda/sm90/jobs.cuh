// How work reaches the warps of a persistent block, in either pass.
#pragma once

#include "cuda/common/tickets.cuh"
#include "cuda/sm90/channel.cuh"

namespace spanattn::sm90 {

struct Job {
  plan::WorkItem item;
  int stops = 0;  // there is no item, and none follows
};

// Jobs, from the first block's scheduler to every loader and consumer warp of the cluster.
template <class T>
class JobQueue {
 public:
  static constexpr int kSlots = T::kJobSlots;
  // Tiles left to load when the next job is asked for: time for a ticket, a plan lookup and a trip to memory.
  static constexpr int kNotice = 3;

  SPANATTN_DEVICE void init() {
    channel_.init(T::kConsumerWarps + T::kLoaders);
    wanted_.init(1);
  }

  // The readers' side.
  SPANATTN_DEVICE const Job& await(uint32_t count) const {
    channel_.filled[slot(count)].template wait<kIsCluster>(channel_.parity(count));
    return (*this)[count];
  }
  SPANATTN_DEVICE const Job& operator[](uint32_t count) const { return jobs_[slot(count)]; }
  SPANATTN_DEVICE void want_next() { wanted_.arrive_if(T::block_rank() == 0); }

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

  // Until all have released the job that had this one's slot.
  SPANATTN_DEVICE void await_room(uint32_t count) const {
    if (count >= kSlots) channel_.emptied[slot(count)].template wait<kIsCluster>(channel_.parity(count) ^ 1);
  }

  // Without a cluster, a job may be written in place.
  SPANATTN_DEVICE Job& draft(uint32_t count) { return jobs_[slot(count)]; }
  SPANATTN_DEVICE void publish(uint32_t count) { channel_.filled[slot(count)].arrive_if(true); }

  SPANATTN_DEVICE void publish(uint32_t count, const Job& job) {
    draft(count) = job;
    if constexpr (kIsCluster) {
      for (int block = 1; block < T::kBlocks; ++block) *ptx::in_block(&jobs_[slot(count)], block) = job;
      ptx::fence_cluster();
      for (int block = 1; block < T::kBlocks; ++block) channel_.filled[slot(count)].arrive_at_if(block, true);
    }
    publish(count);
  }

 private:
  static constexpr bool kIsCluster = T::kBlocks > 1;
  SPANATTN_DEVICE static uint32_t slot(uint32_t count) { return count % kSlots; }

  Job jobs_[kSlots];
  Channel<kSlots, T::kBlocks> channel_;
  ptx::Barrier wanted_;  // from the loader of the first block's streamed tiles, as it nears a job's end
};

// A loader's loop.
template <class T, class Load>
SPANATTN_DEVICE void for_each_job(JobQueue<T>& jobs, const Load& load) {
  for (uint32_t count = 0; jobs.await(count).stops == 0; ++count) {
    load(jobs[count].item);
    jobs.release(count, true);
  }
}

}  // namespace spanattn::sm90

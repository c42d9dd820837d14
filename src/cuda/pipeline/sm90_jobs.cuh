// How work reaches the warps of a persistent forward block.
#pragma once

#include "cuda/pipeline/channel.cuh"
#include "cuda/pipeline/tickets.cuh"
#include "plan/equal_jobs.hpp"

namespace spanattn::sm90 {

// The warpgroups share 504 registers a lane, or with three consumers 512.
template <class T>
inline constexpr int kProducerRegisters = T::kGroups == 2 ? 40 : 32;
template <class T>
inline constexpr int kConsumerRegisters = T::kGroups == 2 ? 232 : 160;

struct alignas(16) Job {
  enum Kind : int { kFirstTry, kCareful, kStop };  // NOLINT(performance-enum-size): it has a word to itself

  static constexpr uint32_t kAllWarps = ~0U;

  plan::WorkItem item;
  Kind kind = kFirstTry;
  uint32_t warps = kAllWarps;  // the cluster's consumer warps that are to store their rows
};

// Jobs, from the first block's scheduler to every loader and consumer warp of the cluster.
template <class T>
class JobQueue {
 public:
  static constexpr int kStages = T::kJobStages;
  // Tiles left to load when the next job is asked for: time for a ticket, a plan lookup and a trip to memory.
  static constexpr int kNotice = 3;

  SPANATTN_DEVICE void init() {
    channel_.init(T::kConsumerWarps + T::kLoaders);
    wanted_.init(1);
    for (uint32_t& failed : failed_warps_) failed = 0;
  }

  // The readers' side.
  SPANATTN_DEVICE const Job& await(uint32_t count) const {
    channel_.filled[stage(count)].template wait<kIsCluster>(channel_.parity(count));
    return (*this)[count];
  }
  SPANATTN_DEVICE const Job& operator[](uint32_t count) const { return jobs_[stage(count)]; }
  SPANATTN_DEVICE void want_next() { wanted_.arrive_if(T::block_in_cluster() == 0); }

  SPANATTN_DEVICE void report_failure(uint32_t count, int cluster_warp) {
    uint32_t* failed = &failed_warps_[stage(count)];
    atomicOr(kIsCluster ? ptx::in_block(failed, 0) : failed, 1U << cluster_warp);
    if constexpr (kIsCluster) ptx::fence_cluster();
  }

  // `is_speaker` holds in one thread of each reading warp.
  SPANATTN_DEVICE void release(uint32_t count, bool is_speaker) {
    if constexpr (kIsCluster) {
      channel_.emptied[stage(count)].arrive_at_if(0, is_speaker);
    } else {
      channel_.emptied[stage(count)].arrive_if(is_speaker);
    }
  }

  // The scheduler's side.
  SPANATTN_DEVICE void await_want_after(uint32_t count) const { wanted_.wait(count % 2); }

  // Waits until all have released a job, and returns the warps that failed at it.
  SPANATTN_DEVICE uint32_t retire(uint32_t count) {
    channel_.emptied[stage(count)].template wait<kIsCluster>(channel_.parity(count));
    const uint32_t failed = failed_warps_[stage(count)];
    failed_warps_[stage(count)] = 0;
    return failed;
  }

  SPANATTN_DEVICE void publish(uint32_t count, const Job& job) {
    jobs_[stage(count)] = job;
    if constexpr (kIsCluster) {
      for (int block = 1; block < T::kBlocks; ++block) *ptx::in_block(&jobs_[stage(count)], block) = job;
      ptx::fence_cluster();
      for (int block = 1; block < T::kBlocks; ++block) channel_.filled[stage(count)].arrive_at_if(block, true);
    }
    channel_.filled[stage(count)].arrive_if(true);
  }

 private:
  static constexpr bool kIsCluster = T::kBlocks > 1;
  SPANATTN_DEVICE static uint32_t stage(uint32_t count) { return count % kStages; }

  Job jobs_[kStages];
  uint32_t failed_warps_[kStages];
  Channel<kStages, T::kBlocks> channel_;
  ptx::Barrier wanted_;  // from the loader of the first block's streamed tiles, as it nears a job's end
};

// The scheduler. It takes tickets as late as the loaders allow, so that "longest first" holds, and sends
// failed jobs round again.
template <class T>
SPANATTN_DEVICE void schedule_jobs(const cuda::Schedule& schedule, JobQueue<T>& jobs, Job::Kind first_kind,
                                   const plan::EqualJobs& equal_jobs = {}) {
  const plan::LastWave::Cut cut = schedule.last_wave.cut(count_tickets(schedule));
  const int tickets = cut.tickets;
  int ticket = first_ticket(schedule, tickets, T::kBlocks);
  uint32_t retired = 0;
  bool last_had_tiles = false;
  for (uint32_t issued = 0;; ++issued) {
    if (issued > 0) jobs.await_want_after(issued - 1);
    uint32_t failed = issued - retired == JobQueue<T>::kStages ? jobs.retire(retired++) : 0;
    if (failed == 0 && issued > 0 && ticket < tickets) ticket = next_ticket(schedule, ticket);
    // Consumers finish a job only once they see the next, so an empty one must follow the last before it can retire.
    const bool is_draining = ticket >= tickets && !last_had_tiles;
    while (is_draining && failed == 0 && retired < issued) failed = jobs.retire(retired++);

    Job job;
    if (failed != 0) {
      job = {jobs[retired - 1].item, Job::kCareful, failed};
    } else if (ticket < tickets) {
      job.kind = first_kind;
      if (equal_jobs) {
        job.item = equal_jobs.item(ticket);
      } else if (schedule.jobs != nullptr) {
        job.item = schedule.jobs[ticket].item;
      } else {
        job.item = plan::LastWave::item(schedule.order, schedule.plan, cut, ticket);
      }
    } else if (is_draining) {
      job.kind = Job::kStop;
    }
    last_had_tiles = job.item.tile_count > 0;
    jobs.publish(issued, job);
    if (job.kind == Job::kStop) return;
  }
}

// A loader's loop.
template <class T, class Load>
SPANATTN_DEVICE void for_each_job(JobQueue<T>& jobs, const Load& load) {
  for (uint32_t count = 0; jobs.await(count).kind != Job::kStop; ++count) {
    load(jobs[count].item);
    jobs.release(count, true);
  }
}

}  // namespace spanattn::sm90

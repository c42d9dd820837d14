// A backward pass's jobs, worked out beforehand, and the counters by which blocks share the work on the queries that
// comes before and after those jobs. The sm90 backward kernel's README has the protocol.
#pragma once

#include "plan/arena.hpp"
#include "plan/work.hpp"

namespace spanattn::cuda {

// One sequence's queries in the heads that share a key head: all that a ticket reads and adds to.
struct alignas(16) QueryGroup {
  int batch;
  int first_head;
  plan::Interval queries;
  // These count down. The first, second and last count stretches.
  int to_prepare;  // that no warp has claimed
  int unprepared;
  int adders;  // of all its tickets, whose sums may still be on their way
  int to_round;
};

struct alignas(16) BackwardJob {
  static constexpr uint32_t kStops = 1;
  static constexpr uint32_t kEndsTicket = 2;  // and counts among its group's adders
  // What the consumers do first, to the groups below.
  static constexpr uint32_t kPreparesOwn = 4;
  static constexpr uint32_t kPreparesLater = 8;
  static constexpr uint32_t kRoundsEarlier = 16;

  plan::WorkItem item;
  uint32_t duties = 0;
  int own_group = 0;
  int later_group = 0;    // that of a ticket which is soon to be taken
  int last_group = 0;     // that of the block's last ticket
  int earlier_group = 0;  // that of the one before, for which the adders have had time
};

struct JobList {
  JobList() = default;
  JobList(int64_t tickets, int heads_per_ticket, Arena& workspace)
      : jobs(workspace.take<BackwardJob>(tickets * heads_per_ticket)), groups(workspace.take<QueryGroup>(tickets)) {}

  BackwardJob* jobs = nullptr;   // [tickets, their heads]; null if the kernel is to work them out
  QueryGroup* groups = nullptr;  // [rows of the plan, key heads], at each sequence's first row
};

}  // namespace spanattn::cuda

// The backward pass's two passes over the queries, when they run beside its main kernel; see src/cuda/README.md.
#pragma once

#include <cstdint>

#include "plan/host_device.hpp"

namespace spanattn::cuda {

// A unit is one sequence's queries, in the heads of one ticket.
struct UnitProgress {
  int prepared_shares;
  int finished_adders;  // summed over its tickets
};

struct SideCounts {
  int taken_shares;         // by the first pass
  uint32_t working_blocks;  // of the main kernel; the others leave their multiprocessors to the last pass
};

struct SidePasses {
  // A share is what a warp takes at a time: so many queries of one head.
  static constexpr int kShareQueries = 64;

  int processors = 0;         // of the first pass, and the most of the last; none if they run before and after instead
  int adders = 0;             // of a ticket
  float finishing_steps = 0;  // the last pass's work, measured in steps of the main kernel

  SideCounts* counts = nullptr;
  UnitProgress* units = nullptr;  // [rows of the plan, key heads]; a unit has that of its first row
  int* first_shares = nullptr;    // [segments + 1], counted for one head

  SPANATTN_HD explicit operator bool() const { return processors > 0; }
};

}  // namespace spanattn::cuda

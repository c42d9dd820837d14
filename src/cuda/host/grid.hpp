#pragma once

#include "core/problem.hpp"

namespace spanattn::cuda {

// One launch of a kernel that has a single argument, on the problem's stream.
struct Grid {
  const Problem& problem;
  const void* function;
  int clusters;
  int threads;
  int cluster_blocks = 1;
  int shared_bytes = 0;
  bool starts_early = false;  // see Kernel::starts_early

  // The device must be current.
  void launch(const void* params) const;
};

}  // namespace spanattn::cuda

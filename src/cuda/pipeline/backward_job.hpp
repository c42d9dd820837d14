#pragma once

#include "plan/work.hpp"

namespace spanattn::cuda {

struct alignas(16) BackwardJob {
  plan::WorkItem item;
  int stops = 0;  // the block, instead
};

}  // namespace spanattn::cuda

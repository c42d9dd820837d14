#pragma once

#include "plan/work.hpp"

namespace spanattn::cuda {

struct alignas(16) ListedJob {
  plan::WorkItem item;
  int stops = 0;  // a backward block, instead
};

}  // namespace spanattn::cuda

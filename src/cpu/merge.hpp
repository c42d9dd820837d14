#pragma once

#include "core/merge.hpp"

namespace spanattn::cpu {

// 0 threads leaves their number to OpenMP.
void merge_on_host(const Merging& merging, int threads);

}  // namespace spanattn::cpu

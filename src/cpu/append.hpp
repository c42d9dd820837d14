#pragma once

#include "core/append.hpp"

namespace spanattn::cpu {

// 0 threads leaves their number to OpenMP.
void append_on_host(const Appending& appending, int threads);

}  // namespace spanattn::cpu

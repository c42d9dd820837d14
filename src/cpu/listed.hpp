// Both passes where each query lists its keys.
#pragma once

#include "cpu/kernels.hpp"

namespace spanattn::cpu {

void listed_forward(const Problem& problem);

// Adds to the sums of dq, and writes dk and dv.
void listed_gradients(const Problem& problem, const QuerySums& sums);

}  // namespace spanattn::cpu

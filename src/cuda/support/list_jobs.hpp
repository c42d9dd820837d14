#pragma once

#include "cuda/kernels/params.hpp"
#include "route/work_sharing.hpp"

namespace spanattn::cuda {

// Fills params.list, for a kernel with this many adders in a block.
void list_jobs(const BackwardParams& params, const route::WorkSharing& sharing, int adders, const Problem& problem);

}  // namespace spanattn::cuda

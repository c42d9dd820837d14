#pragma once

#include "cuda/kernels/params.hpp"

namespace spanattn::cuda {

// Fills params.jobs, which has room for this many tickets.
void list_jobs(const BackwardParams& params, const Schedule& schedule, int64_t most_tickets, const Problem& problem);

}  // namespace spanattn::cuda

#pragma once

#include "core/problem.hpp"
#include "cuda/pipeline/schedule.hpp"

namespace spanattn::cuda {

// Fills schedule.jobs, which has room for this many, and clears the counter of tickets.
void list_jobs(const Schedule& schedule, int64_t most_jobs, const Problem& problem);

}  // namespace spanattn::cuda

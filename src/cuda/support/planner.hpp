#pragma once

#include "core/problem.hpp"
#include "plan/plan.hpp"

namespace spanattn::cuda {

// Fills in a plan that is laid out in device memory, on the problem's stream and without waiting.
void plan_on_device(const Problem& problem, const plan::Plan& plan);

}  // namespace spanattn::cuda

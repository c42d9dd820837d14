// The two passes on the host's processor.
#pragma once

#include "core/problem.hpp"
#include "plan/plan.hpp"

namespace spanattn::cpu {

void forward(const Problem& problem, const plan::Plan& plan);

size_t backward_workspace_bytes(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

}  // namespace spanattn::cpu

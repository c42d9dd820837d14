// The back end for Hopper: compute capability 9.0.
#pragma once

#include <string>

#include "core/problem.hpp"
#include "plan/plan.hpp"

namespace spanattn::sm90 {

std::string why_unusable(spanattn_device device);

Requirements forward_requirements(const Problem& problem);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace);

Requirements backward_requirements(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

}  // namespace spanattn::sm90

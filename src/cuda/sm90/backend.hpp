// The back end for Hopper: compute capability 9.0.
#pragma once

#include "cuda/gpu_backend.hpp"

namespace spanattn::sm90 {

std::string why_unusable(spanattn_device device);

Requirements forward_requirements(const Problem& problem);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace);

Requirements backward_requirements(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

inline constexpr Backend kSm90 =
    cuda::gpu_backend(SPANATTN_SM90, "sm90", why_unusable, {.requirements = forward_requirements, .run = forward},
                      {.requirements = backward_requirements, .run = backward});

}  // namespace spanattn::sm90

// The back end for Ampere, Ada and Blackwell: compute capability 8.0 and later.
#pragma once

#include "cuda/gpu_backend.hpp"

namespace spanattn::sm80 {

std::string why_unusable(spanattn_device device);

Requirements forward_requirements(const Problem& problem);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace);

Requirements backward_requirements(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

inline constexpr Backend kSm80 =
    cuda::gpu_backend(SPANATTN_SM80, "sm80", why_unusable, {.requirements = forward_requirements, .run = forward},
                      {.requirements = backward_requirements, .run = backward});

}  // namespace spanattn::sm80

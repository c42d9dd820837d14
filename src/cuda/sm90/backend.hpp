// The back end for Hopper: compute capability 9.0.
#pragma once

#include <string>

#include "core/backend.hpp"
#include "cuda/planner.hpp"

namespace spanattn::sm90 {

std::string why_unusable(spanattn_device device);

Requirements forward_requirements(const Problem& problem);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace);

Requirements backward_requirements(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

inline constexpr Backend kSm90{.id = SPANATTN_SM90,
                               .name = "sm90",
                               .dtypes = 1U << SPANATTN_BFLOAT16 | 1U << SPANATTN_FLOAT16,
                               .why_unusable = why_unusable,
                               .plan = cuda::plan_on_device,
                               .forward = {.min_head_size = 1,
                                           .max_head_size = 256,
                                           .features = kEveryOption | kNoQueryHeads | kPart | kMerging,
                                           .requirements = forward_requirements,
                                           .run = forward},
                               .backward = {.min_head_size = 1,
                                            .max_head_size = 256,
                                            .features = kEveryOption | kPart,
                                            .requirements = backward_requirements,
                                            .run = backward}};

}  // namespace spanattn::sm90

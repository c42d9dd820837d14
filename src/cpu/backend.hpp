// The back end for the host's processor.
#pragma once

#include <string>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"
#include "plan/host_planner.hpp"

namespace spanattn::cpu {

Requirements forward_requirements(const Problem& problem);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace);

Requirements backward_requirements(const Problem& problem);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace);

inline constexpr unsigned kFeatures = ~unsigned{kLongExpression | kHugeOutput};

inline constexpr Backend kCpu{
    .id = SPANATTN_CPU,
    .name = "cpu",
    .dtypes = 1U << SPANATTN_BFLOAT16 | 1U << SPANATTN_FLOAT16 | 1U << SPANATTN_FLOAT32,
    .why_unusable =
        [](spanattn_device device) { return std::string(device.type == SPANATTN_HOST ? "" : "it needs CPU tensors"); },
    .plan = [](const Problem& problem, const plan::Plan& plan) { plan::plan_on_host(problem.geometry, plan); },
    .forward = {.min_head_size = 0,
                .max_head_size = kMaxHeadSize,
                .features = kFeatures,
                .requirements = forward_requirements,
                .run = forward},
    .backward = {.min_head_size = 0,
                 .max_head_size = kMaxHeadSize,
                 .features = kFeatures,
                 .requirements = backward_requirements,
                 .run = backward}};

}  // namespace spanattn::cpu

// What the kernels of every architecture can do.
#pragma once

#include "core/backend.hpp"
#include "cuda/planner.hpp"

namespace spanattn::cuda {

// The passes need only have their functions.
constexpr Backend gpu_backend(spanattn_backend id, const char* name, std::string (*why_unusable)(spanattn_device),
                              Pass forward, Pass backward) {
  const auto with_features = [](Pass pass, unsigned features) {
    return Pass{.min_head_size = 1,
                .max_head_size = 256,
                .features = features,
                .requirements = pass.requirements,
                .run = pass.run};
  };
  return {.id = id,
          .name = name,
          .dtypes = 1U << SPANATTN_BFLOAT16 | 1U << SPANATTN_FLOAT16,
          .why_unusable = why_unusable,
          .plan = plan_on_device,
          .forward = with_features(forward, kEveryOption | kPart | kMerging | kNoQueryHeads | kPages),
          .backward = with_features(backward, kEveryOption | kPart)};
}

}  // namespace spanattn::cuda

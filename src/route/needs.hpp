// What a problem asks of a kernel.
#pragma once

#include <string>

#include "core/kernel.hpp"
#include "core/problem.hpp"

namespace spanattn::route {

struct Needs {
  explicit Needs(const Problem& problem);

  [[nodiscard]] bool are_met_by(const Kernel& kernel) const;

  // Whether the only option is an additive mask. Most hold just zeros and minus infinity, and so need no general
  // kernel.
  [[nodiscard]] bool only_masks_add() const {
    return features.has(Feature::kAdditiveMask) && !options.has_any(kScoreOptions);
  }

  // In a user's words, for a back end none of whose kernels meets them.
  [[nodiscard]] std::string unmet_by(spanattn_backend backend) const;

  Pass pass;
  spanattn_precision precision = SPANATTN_FULL;
  int dtype;
  int head_size;
  int value_size;
  Features features;
  OptionNames options;
  KeySource key_source;
  KeyDtype key_dtype;
  bool values_are_in_keys;
};

}  // namespace spanattn::route

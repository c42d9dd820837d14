// Which of the lean and the general kernels a call launches.
#pragma once

#include "core/options.hpp"

namespace spanattn::cuda {

enum class Variants : uint8_t {
  kLean,
  kGeneral,
  kEither,  // as the plan says; see Runs
};

inline Variants forward_variants(const ScoreOptions& options) {
  if (options.has_bias() || options.softcap > 0 || options.alibi_slopes.rows > 0 || options.sinks.rows > 0 ||
      options.dropout.is_active())
    return Variants::kGeneral;
  return options.addend_count > 0 ? Variants::kEither : Variants::kLean;
}

inline Variants backward_variants(ScoreOptions options) {
  // Sinks are in the lse. Beside an addend, they say that the forward pass left that in a general kernel's units.
  if (options.addend_count == 0) options.sinks = {};
  for (const Addend& addend : options.addends) {
    if (addend.gradient.data != nullptr) return Variants::kGeneral;
  }
  return forward_variants(options);
}

}  // namespace spanattn::cuda

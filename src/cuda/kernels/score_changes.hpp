// What a general kernel does to its scores, as the host hands it over.
#pragma once

#include "core/problem.hpp"

namespace spanattn::cuda {

struct ScoreChanges {
  ScoreChanges() = default;
  explicit ScoreChanges(const Problem& problem)
      : options(problem.options),
        is_needed(options.softcap > 0 || options.addend_count > 0 || options.alibi_slopes.rows > 0),
        // The forward pass has the sign in its copy of q.
        scale(problem.is_backward ? problem.scale.with_sign() : problem.scale.natural),
        inverse_softcap(options.softcap > 0 ? 1 / options.softcap : 0) {
    if (!problem.is_backward) return;
    for (Addend& addend : options.addends) {
      addend.values = addend.values.transposed();
      addend.gradient = addend.gradient.transposed();
    }
  }

  // What is left for the softmax to apply. Changed scores are in natural units: log2(e) times a bias could overflow.
  [[nodiscard]] Scale scale_after(Scale given) const { return is_needed ? Scale(1) : given; }

  ScoreOptions options;  // whose "queries" are the kernel's rows, in either pass
  bool is_needed = false;
  float scale = 1;
  float inverse_softcap = 0;
};

}  // namespace spanattn::cuda

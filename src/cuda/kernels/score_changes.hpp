// What a general kernel does to its scores, as the host hands it over.
#pragma once

#include <algorithm>
#include <cfloat>
#include <numbers>

#include "core/problem.hpp"

namespace spanattn::cuda {

struct ScoreChanges {
  ScoreChanges() = default;
  explicit ScoreChanges(const Problem& problem)
      : options(problem.options),
        is_needed(options.softcap > 0 || options.addend_count > 0 || options.alibi_slopes.rows > 0),
        has_low_cap(0x1p-10F <= options.softcap && options.softcap <= 64),
        // The forward pass has the sign in its copy of q.
        scale(problem.is_backward ? problem.scale.with_sign() : problem.scale.natural) {
    if (has_low_cap) {
      inverse_softcap = 1 / options.softcap;
      derivative_factor = 4 * inverse_softcap * inverse_softcap;
      scale *= 2 * std::numbers::log2e_v<float>;
    }
    if (options.softcap > 0) scale = std::clamp(scale / options.softcap, -FLT_MAX, FLT_MAX);
    if (!problem.is_backward) return;
    for (Addend& addend : options.addends) {
      addend.values = addend.values.transposed();
      addend.gradient = addend.gradient.transposed();
      has_gradients = has_gradients || addend.gradient.data != nullptr;
    }
  }

  // What is left for the softmax to apply. Changed scores are in natural units: log2(e) times a bias could overflow.
  [[nodiscard]] Scale scale_after(Scale given) const { return is_needed ? Scale(1) : given; }

  ScoreOptions options;  // whose "queries" are the kernel's rows, in either pass
  bool is_needed = false;
  bool has_gradients = false;  // of addends
  // Then a tanh from one exponential will do. Near zero its error is up to 1.2e-7 of the cap, which a higher
  // cap would lift above the lse's tolerance.
  bool has_low_cap = false;
  float inverse_softcap = 0;  // only of a low cap, as is the next
  float derivative_factor = 0;
  float scale = 1;  // from a raw product to a score, or to the argument of the softcap's function
};

}  // namespace spanattn::cuda

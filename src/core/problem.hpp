// A validated call, as every back end receives it.
#pragma once

#include <spanattn/spanattn.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/listing.hpp"
#include "core/option_names.hpp"
#include "core/options.hpp"
#include "core/pages.hpp"
#include "plan/geometry.hpp"

namespace spanattn {

// [batch, tokens, heads, size]. Strides count elements.
struct TokenTensor {
  void* data = nullptr;
  int dtype = SPANATTN_ABSENT;
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  int size = 0;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t element_stride = 0;

  [[nodiscard]] SPANATTN_HD int64_t vectors() const { return int64_t{batch} * tokens * heads; }
  [[nodiscard]] SPANATTN_HD int64_t offset(int b, int token, int head) const {
    return b * batch_stride + token * token_stride + head * head_stride;
  }

  // The layout of a new tensor like this one, with vectors of another size. It has no data yet.
  [[nodiscard]] TokenTensor contiguous(int new_size) const {
    const int64_t token = int64_t{heads} * new_size;
    return {nullptr, dtype, batch, tokens, heads, new_size, token * tokens, token, new_size, 1};
  }
};

// A finite scale as float32 kernels take it.
struct Scale {
  Scale() = default;
  explicit Scale(double scale) {
    const auto magnitude = [](double value) { return static_cast<float>(std::min<double>(std::abs(value), FLT_MAX)); };
    if (magnitude(scale) == 0) return;
    sign = scale < 0 ? -1 : 1;
    natural = magnitude(scale);
    base2 = magnitude(scale * std::numbers::log2e);
  }

  [[nodiscard]] SPANATTN_HD float with_sign() const { return sign * natural; }

  float sign = 0;     // 1, 0 or -1
  float natural = 1;  // positive
  float base2 = 1;    // natural * log2(e)
};

// A tensor that the call lacks has null data. Those shaped like lse have vectors of size 1. A backward problem without
// lse_parts may have results that are merged over more keys than it has.
struct Problem {
  spanattn_call call{};        // kernels may read the options that they claim from here
  OptionNames options_in_use;  // but for hints, which need no claim
  bool is_backward = false;
  bool is_part = false;               // of a larger problem
  bool is_mask_validated = false;     // by the caller, or there is none
  bool accumulates = false;           // adds to every gradient, and all are float32
  bool sums_addend_gradient = false;  // over an axis that the addend is shared over
  TokenTensor q, k, v, out, lse, lse_parts;
  TokenTensor out_residual, weight_excess, lse_residual, max_scores;
  Pages pages;  // where there are any, k and v hold them, and only the geometry counts keys and batch rows
  Listing listing;
  TokenTensor dout, dlse;
  TokenTensor dq, dk, dv;   // each in q's dtype or float32
  float* dsinks = nullptr;  // contiguous, as many as the sinks
  Scale scale;
  ScoreOptions options;
  plan::Geometry geometry;  // transposed for the backward pass, unless the keys are listed
  spanattn_device device{};
  void* stream = nullptr;
  int threads = 0;           // on the host; 0 leaves it to OpenMP
  int spare_processors = 0;  // that a persistent kernel leaves free; it may exceed the GPU's

  [[nodiscard]] bool is_deterministic() const { return call.deterministic != 0; }
  [[nodiscard]] bool merges() const { return call.merges != 0; }

  // Whether each value is the beginning of its key, as in a latent cache.
  [[nodiscard]] bool values_are_in_keys() const {
    const auto steps_alike = [&](int size, int64_t TokenTensor::* stride) {
      return size < 2 || k.*stride == v.*stride;
    };
    return call.cache_layout == SPANATTN_SPLIT ||
           (v.data == k.data && v.size <= k.size && steps_alike(v.batch, &TokenTensor::batch_stride) &&
            steps_alike(v.tokens, &TokenTensor::token_stride) && steps_alike(v.heads, &TokenTensor::head_stride) &&
            steps_alike(v.size, &TokenTensor::element_stride));
  }
};

}  // namespace spanattn

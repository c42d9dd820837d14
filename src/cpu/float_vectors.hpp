// Single vectors of the caller's tensors as float32, for the code that is compiled once.
#pragma once

#include "core/problem.hpp"

namespace spanattn::cpu {

inline void read_vector(const TokenTensor& tensor, Pages::Place place, int head, float* to, float factor = 1) {
  const auto read = [&](const auto* values) {
    const int64_t offset = tensor.offset(place.page, place.token, head);
    for (int n = 0; n < tensor.size; ++n)
      to[n] = static_cast<float>(values[offset + n * tensor.element_stride]) * factor;
  };
  if (tensor.dtype == SPANATTN_FLOAT8_E4M3FN) return read(static_cast<const E4m3*>(tensor.data));
  with_floats(tensor.data, tensor.dtype, read);
}

// Only float32 can be added to.
inline void write_vector(const float* from, float factor, bool adds, const TokenTensor& tensor, Pages::Place place,
                         int head) {
  const int64_t offset = tensor.offset(place.page, place.token, head);
  for (int n = 0; n < tensor.size; ++n) {
    const int64_t index = offset + n * tensor.element_stride;
    const float value = from[n] * factor;
    if (tensor.dtype == SPANATTN_FLOAT32) {
      float& held = static_cast<float*>(tensor.data)[index];
      held = adds ? held + value : value;
    } else {
      static_cast<uint16_t*>(tensor.data)[index] =
          tensor.dtype == SPANATTN_BFLOAT16 ? rounded<Bfloat16>(value).bits : rounded<Float16>(value).bits;
    }
  }
}

}  // namespace spanattn::cpu

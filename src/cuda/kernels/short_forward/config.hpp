// The configurations of the forward kernel for short sequences, which serve sm90 too. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"

namespace spanattn::sm80 {

struct ShortForwardConfig {
  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const { return cuda::short_row(Pass::kShortForward, head_size, shared_kib); }
};

inline constexpr ShortForwardConfig kShortForward64{.head_size = 64, .value_size = 64, .shared_kib = 20};
inline constexpr ShortForwardConfig kShortForward128{.head_size = 128, .value_size = 128, .shared_kib = 40};

}  // namespace spanattn::sm80

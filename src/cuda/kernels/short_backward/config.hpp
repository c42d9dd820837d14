// The configurations of the backward kernel for short sequences, which serve sm90 too. Each is a row of
// route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"

namespace spanattn::sm80 {

struct ShortBackwardConfig {
  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const { return cuda::short_row(Pass::kShortBackward, head_size, shared_kib); }
};

inline constexpr ShortBackwardConfig kShortBackward64{.head_size = 64, .value_size = 64, .shared_kib = 24};
inline constexpr ShortBackwardConfig kShortBackward128{.head_size = 128, .value_size = 128, .shared_kib = 48};

}  // namespace spanattn::sm80

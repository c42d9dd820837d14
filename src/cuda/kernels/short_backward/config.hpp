// The configurations of the backward kernel for short sequences, which serve sm90 too. Each is a row of
// route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"

namespace spanattn::sm80 {

inline constexpr cuda::ShortConfig kShortBackward64{.pass = Pass::kShortBackward, .head_size = 64, .shared_kib = 24};
inline constexpr cuda::ShortConfig kShortBackward128{.pass = Pass::kShortBackward, .head_size = 128, .shared_kib = 48};

}  // namespace spanattn::sm80

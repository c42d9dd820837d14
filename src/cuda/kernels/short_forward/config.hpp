// The configurations of the forward kernel for short sequences, which serve sm90 too. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"

namespace spanattn::sm80 {

inline constexpr cuda::ShortConfig kShortForward64{.pass = Pass::kShortForward, .head_size = 64, .shared_kib = 20};
inline constexpr cuda::ShortConfig kShortForward128{.pass = Pass::kShortForward, .head_size = 128, .shared_kib = 40};

}  // namespace spanattn::sm80

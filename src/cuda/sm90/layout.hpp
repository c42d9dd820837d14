#pragma once

#include "cuda/common/layout.hpp"
#include "cuda/kernel_image.hpp"

namespace spanattn::sm90 {

using cuda::kPanelColumns;
using cuda::kWarpRows;
using cuda::Purpose;

inline constexpr int kGroupRows = 64;  // of a warpgroup

}  // namespace spanattn::sm90

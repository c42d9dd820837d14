#pragma once

#include "cuda/tile/layout.hpp"

namespace spanattn::sm90 {

using cuda::kPanelColumns;
using cuda::kWarpRows;

inline constexpr int kGroupRows = 64;  // of a warpgroup

}  // namespace spanattn::sm90

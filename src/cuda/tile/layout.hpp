#pragma once

namespace spanattn::cuda {

// A tile lies in shared memory as panels of this many 16-bit columns: 128 bytes, the widest swizzle.
inline constexpr int kPanelColumns = 64;
inline constexpr int kWarpRows = 16;  // of a fragment
inline constexpr int kWarpSize = 32;

}  // namespace spanattn::cuda

#pragma once

namespace spanattn::sm90 {

// A tile lies in shared memory as panels of this many 16-bit columns: 128 bytes, the widest swizzle.
inline constexpr int kPanelColumns = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kGroupRows = 64;  // of a warpgroup

}  // namespace spanattn::sm90

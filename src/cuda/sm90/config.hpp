// The forward kernels' configurations. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "plan/region.hpp"

namespace spanattn::sm90 {

// A tile lies in shared memory as panels of this many 16-bit columns: 128 bytes, the widest swizzle.
inline constexpr int kPanelColumns = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kGroupRows = 64;

struct ForwardConfig {
  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  int tile_keys = 128;
  int groups = 2;  // consumer warpgroups, of 64 queries each
  int blocks = 1;  // of a cluster; they share K and V, and each has its own queries
  int key_stages = 2;
  int value_stages = 2;
  int out_panels;  // of each warp's buffer for TMA stores; with none, rows are stored straight from registers
  bool q_in_registers = false;
  bool chains_jobs = false;  // issues a job's first scores before the previous job's last values
  bool takes_turns = false;  // the warpgroups issue their products in strict rotation

  [[nodiscard]] constexpr int block_queries() const { return groups * kGroupRows; }
  [[nodiscard]] constexpr int threads() const { return 128 * (groups + 1); }
  [[nodiscard]] constexpr plan::TileShape tile() const { return {blocks * block_queries(), tile_keys}; }

  // The same kernel as a cluster of two.
  [[nodiscard]] constexpr ForwardConfig paired() const {
    ForwardConfig config = *this;
    config.blocks = 2;
    config.takes_turns = true;
    return config;
  }
};

inline constexpr ForwardConfig kHead64{
    .head_size = 64, .value_size = 64, .key_stages = 4, .value_stages = 4, .out_panels = 1, .q_in_registers = true, .chains_jobs = true};
inline constexpr ForwardConfig kHead128{
    .head_size = 128, .value_size = 128, .out_panels = 2, .q_in_registers = true, .chains_jobs = true};
inline constexpr ForwardConfig kHead192{.head_size = 192, .value_size = 128, .out_panels = 1};
inline constexpr ForwardConfig kHead256{.head_size = 256, .value_size = 256, .tile_keys = 80, .out_panels = 0};

inline constexpr ForwardConfig kHead128Paired = kHead128.paired();
inline constexpr ForwardConfig kHead192Paired = kHead192.paired();
inline constexpr ForwardConfig kHead256Paired = kHead256.paired();

}  // namespace spanattn::sm90

// The 8-bit forward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/wgmma_layout.hpp"

namespace spanattn::sm90 {

struct EightBitConfig {
  int head_size;  // smaller ones are filled with zeros
  int value_size = head_size;
  Purpose purpose = Purpose::kAny;
  int blocks = 1;  // of a cluster; they share K and V, and each has its own queries
  int groups = 2;  // consumer warpgroups, of 64 queries each
  int stages = 4;
  bool takes_turns = false;  // at issuing products, which keeps the warpgroups out of step
  int shared_kib;            // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    Kernel kernel = cuda::eight_bit_row(SPANATTN_SM90, head_size, /*has_fp8=*/true);
    kernel.purpose = purpose;
    kernel.tile.queries = blocks * groups * kGroupRows;
    kernel.shared_kib = shared_kib;
    kernel.threads = 128 * (groups + 1);
    kernel.blocks = blocks;
    kernel.starts_early = true;
    return kernel;
  }
};

inline constexpr EightBitConfig kEightBit64{
    .head_size = 64, .groups = 3, .stages = 6, .takes_turns = true, .shared_kib = 171};
inline constexpr EightBitConfig kEightBit128{.head_size = 128, .shared_kib = 221};
inline constexpr EightBitConfig kEightBit128Paired{
    .head_size = 128, .purpose = Purpose::kEqualRows, .blocks = 2, .takes_turns = true, .shared_kib = 221};

}  // namespace spanattn::sm90

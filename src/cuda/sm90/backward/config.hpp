// The backward kernels' configurations. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "cuda/sm90/layout.hpp"
#include "plan/region.hpp"

namespace spanattn::sm90 {

struct BackwardConfig {
  // In the transposed plan a tile's "queries" are the keys that a block owns, 64 for each warpgroup, and its "keys" are
  // the queries that stream past them.
  static constexpr int kGroups = 2;
  static constexpr int kBlockKeys = kGroups * kGroupRows;
  static constexpr int kTileQueries = 64;
  static constexpr plan::TileShape tile() { return {kBlockKeys, kTileQueries}; }

  int head_size;  // of q, k and v; smaller ones are filled with zeros on load
  int query_stages;
};

inline constexpr BackwardConfig kBackward64{.head_size = 64, .query_stages = 4};
inline constexpr BackwardConfig kBackward128{.head_size = 128, .query_stages = 3};

}  // namespace spanattn::sm90

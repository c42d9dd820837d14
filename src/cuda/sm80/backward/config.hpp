// The backward kernels' configurations. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "cuda/params.hpp"
#include "cuda/sm80/shared_memory.hpp"

namespace spanattn::sm80 {

struct BackwardConfig {
  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = false;  // has addends and their gradients, softcap, ALiBi and dropout
  Purpose purpose = Purpose::kAny;
  int block_keys;
  int tile_queries;
  int query_stages = 1;
  int warps = 8;

  // In the transposed plan a tile's "queries" are the keys that a block owns.
  [[nodiscard]] constexpr plan::TileShape tile() const { return {block_keys, tile_queries}; }
  [[nodiscard]] constexpr BackwardConfig general() const {
    BackwardConfig config = *this;
    config.is_general = true;
    config.query_stages = 1;  // softcap needs the place of the last tile's dS, so its dQ cannot wait
    return config;
  }
};

// Each takes as many keys as fit, since every block of keys adds all of dQ once more.
inline constexpr BackwardConfig kBackward64Large{.head_size = 64,
                                                 .value_size = 64,
                                                 .purpose = Purpose::kLargeMemory,
                                                 .block_keys = 128,
                                                 .tile_queries = 128,
                                                 .query_stages = 2};
inline constexpr BackwardConfig kBackward128Large{.head_size = 128,
                                                  .value_size = 128,
                                                  .purpose = Purpose::kLargeMemory,
                                                  .block_keys = 128,
                                                  .tile_queries = 64,
                                                  .query_stages = 2};
inline constexpr BackwardConfig kBackward256Large{
    .head_size = 256, .value_size = 256, .purpose = Purpose::kLargeMemory, .block_keys = 64, .tile_queries = 64};

inline constexpr BackwardConfig kBackward64{
    .head_size = 64, .value_size = 64, .block_keys = 128, .tile_queries = 64, .query_stages = 2};
inline constexpr BackwardConfig kBackward128{
    .head_size = 128, .value_size = 128, .block_keys = 128, .tile_queries = 32};
inline constexpr BackwardConfig kBackward192{.head_size = 192, .value_size = 128, .block_keys = 64, .tile_queries = 64};
inline constexpr BackwardConfig kBackward256{
    .head_size = 256, .value_size = 256, .block_keys = 32, .tile_queries = 32, .warps = 4};

inline constexpr BackwardConfig kBackward64General = kBackward64.general();
inline constexpr BackwardConfig kBackward128General = kBackward128.general();
inline constexpr BackwardConfig kBackward192General = kBackward192.general();
inline constexpr BackwardConfig kBackward256General = kBackward256.general();

// Instantiated by cmake/Kernels.cmake.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
cuda::KernelImage backward_kernel();

}  // namespace spanattn::sm80

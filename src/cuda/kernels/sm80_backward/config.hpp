// The backward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"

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
  int shared_kib;  // the kernel asserts it

  // In the transposed plan a tile's "queries" are the keys that a block owns.
  [[nodiscard]] constexpr plan::TileShape tile() const { return {block_keys, tile_queries}; }
  [[nodiscard]] constexpr BackwardConfig general(int own_shared_kib) const {
    BackwardConfig config = *this;
    config.is_general = true;
    config.query_stages = 1;  // softcap needs the place of the last tile's dS, so its dQ cannot wait
    config.shared_kib = own_shared_kib;
    return config;
  }

  [[nodiscard]] constexpr Kernel row() const {
    return {.backends = {SPANATTN_SM80},
            .pass = Pass::kBackward,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .features = cuda::backward_features(is_general),
            .options = cuda::backward_options(is_general),
            .key_sources = {KeySource::kContiguous},
            .is_general = is_general,
            .purpose = purpose,
            .tile = tile(),
            .shared_kib = shared_kib,
            .threads = warps * cuda::kWarpSize,
            .dq_layout = DqLayout::kFours,
            .dq_marks = warps};
  }
};

// Each takes as many keys as fit, since every block of keys adds all of dQ once more.
inline constexpr BackwardConfig kBackward64Large{.head_size = 64,
                                                 .value_size = 64,
                                                 .purpose = Purpose::kLargeMemory,
                                                 .block_keys = 128,
                                                 .tile_queries = 128,
                                                 .query_stages = 2,
                                                 .shared_kib = 163};
inline constexpr BackwardConfig kBackward96Large{.head_size = 96,
                                                 .value_size = 96,
                                                 .purpose = Purpose::kLargeMemory,
                                                 .block_keys = 128,
                                                 .tile_queries = 64,
                                                 .query_stages = 2,
                                                 .shared_kib = 162};
inline constexpr BackwardConfig kBackward128Large{.head_size = 128,
                                                  .value_size = 128,
                                                  .purpose = Purpose::kLargeMemory,
                                                  .block_keys = 128,
                                                  .tile_queries = 64,
                                                  .query_stages = 2,
                                                  .shared_kib = 162};
inline constexpr BackwardConfig kBackward256Large{.head_size = 256,
                                                  .value_size = 256,
                                                  .purpose = Purpose::kLargeMemory,
                                                  .block_keys = 64,
                                                  .tile_queries = 64,
                                                  .shared_kib = 146};

inline constexpr BackwardConfig kBackward64{
    .head_size = 64, .value_size = 64, .block_keys = 128, .tile_queries = 64, .query_stages = 2, .shared_kib = 98};
inline constexpr BackwardConfig kBackward128{
    .head_size = 128, .value_size = 128, .block_keys = 128, .tile_queries = 32, .shared_kib = 97};
inline constexpr BackwardConfig kBackward192{
    .head_size = 192, .value_size = 128, .block_keys = 64, .tile_queries = 64, .shared_kib = 98};
inline constexpr BackwardConfig kBackward256{
    .head_size = 256, .value_size = 256, .block_keys = 32, .tile_queries = 32, .warps = 4, .shared_kib = 69};

inline constexpr BackwardConfig kBackward64General = kBackward64.general(82);
inline constexpr BackwardConfig kBackward128General = kBackward128.general(97);
inline constexpr BackwardConfig kBackward192General = kBackward192.general(98);
inline constexpr BackwardConfig kBackward256General = kBackward256.general(69);

}  // namespace spanattn::sm80

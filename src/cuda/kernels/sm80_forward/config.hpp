// The forward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::sm80 {

struct ForwardConfig {
  static constexpr int kTileQueries = 128;

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = false;  // has addends, softcap, ALiBi, sinks and dropout
  Purpose purpose = Purpose::kAny;
  int tile_keys = 64;
  int fragments = 1;  // of 16 queries, for each warp
  int residents = 1;  // blocks on a multiprocessor
  bool reads_pages = true;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr plan::TileShape tile() const { return {kTileQueries, tile_keys}; }

  [[nodiscard]] constexpr Kernel row() const {
    return {.backends = {SPANATTN_SM80},
            .pass = Pass::kForward,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .features = cuda::forward_features(is_general),
            .options = cuda::forward_options(is_general),
            .key_sources = cuda::key_sources(reads_pages),
            .is_general = is_general,
            .purpose = purpose,
            .tile = tile(),
            .shared_kib = shared_kib,
            .threads = kTileQueries / (fragments * cuda::kWarpRows) * cuda::kWarpSize,
            .residents = residents};
  }
};

// Two fragments a warp halve the reads of K and V, which only an A100's or an H100's tensor cores are fast enough to
// need. That leaves a block four warps, so two blocks must fit.
inline constexpr ForwardConfig kForward64Large{.head_size = 64,
                                               .value_size = 64,
                                               .purpose = Purpose::kLargeMemory,
                                               .tile_keys = 128,
                                               .fragments = 2,
                                               .residents = 2,
                                               .reads_pages = false,
                                               .shared_kib = 59};  // it has no register to spare
inline constexpr ForwardConfig kForward96Large{.head_size = 96,
                                               .value_size = 96,
                                               .purpose = Purpose::kLargeMemory,
                                               .fragments = 2,
                                               .residents = 2,
                                               .shared_kib = 75};
inline constexpr ForwardConfig kForward128Large{.head_size = 128,
                                                .value_size = 128,
                                                .purpose = Purpose::kLargeMemory,
                                                .fragments = 2,
                                                .residents = 2,
                                                .shared_kib = 75};

inline constexpr ForwardConfig kForward64{.head_size = 64, .value_size = 64, .residents = 2, .shared_kib = 33};
inline constexpr ForwardConfig kForward96{.head_size = 96, .value_size = 96, .shared_kib = 65};
inline constexpr ForwardConfig kForward128{.head_size = 128, .value_size = 128, .shared_kib = 65};
inline constexpr ForwardConfig kForward192{.head_size = 192, .value_size = 128, .shared_kib = 89};
inline constexpr ForwardConfig kForward256{.head_size = 256, .value_size = 256, .tile_keys = 32, .shared_kib = 97};

inline constexpr ForwardConfig kForward64General{
    .head_size = 64, .value_size = 64, .is_general = true, .shared_kib = 33};
inline constexpr ForwardConfig kForward128General{
    .head_size = 128, .value_size = 128, .is_general = true, .shared_kib = 65};
inline constexpr ForwardConfig kForward192General{
    .head_size = 192, .value_size = 128, .is_general = true, .shared_kib = 89};
inline constexpr ForwardConfig kForward256General{
    .head_size = 256, .value_size = 256, .is_general = true, .tile_keys = 32, .shared_kib = 97};

}  // namespace spanattn::sm80

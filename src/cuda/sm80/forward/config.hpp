// The forward kernels' configurations. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "cuda/params.hpp"
#include "cuda/sm80/shared_memory.hpp"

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

  [[nodiscard]] constexpr plan::TileShape tile() const { return {kTileQueries, tile_keys}; }
};

// Two fragments a warp halve the reads of K and V, which only an A100's or an H100's tensor cores are fast enough to
// need. That leaves a block four warps, so two blocks must fit.
inline constexpr ForwardConfig kForward64Large{.head_size = 64,
                                               .value_size = 64,
                                               .purpose = Purpose::kLargeMemory,
                                               .tile_keys = 128,
                                               .fragments = 2,
                                               .residents = 2,
                                               .reads_pages = false};  // it has no register to spare
inline constexpr ForwardConfig kForward128Large{
    .head_size = 128, .value_size = 128, .purpose = Purpose::kLargeMemory, .fragments = 2, .residents = 2};

inline constexpr ForwardConfig kForward64{.head_size = 64, .value_size = 64, .residents = 2};
inline constexpr ForwardConfig kForward128{.head_size = 128, .value_size = 128};
inline constexpr ForwardConfig kForward192{.head_size = 192, .value_size = 128};
inline constexpr ForwardConfig kForward256{.head_size = 256, .value_size = 256, .tile_keys = 32};

inline constexpr ForwardConfig kForward64General{.head_size = 64, .value_size = 64, .is_general = true};
inline constexpr ForwardConfig kForward128General{.head_size = 128, .value_size = 128, .is_general = true};
inline constexpr ForwardConfig kForward192General{.head_size = 192, .value_size = 128, .is_general = true};
inline constexpr ForwardConfig kForward256General{
    .head_size = 256, .value_size = 256, .is_general = true, .tile_keys = 32};

// Instantiated by cmake/Kernels.cmake.
template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
cuda::KernelImage forward_kernel();

}  // namespace spanattn::sm80

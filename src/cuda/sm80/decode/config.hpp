// The decoding kernels' configurations, which serve sm90 too. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "cuda/params.hpp"
#include "cuda/sm80/shared_memory.hpp"

namespace spanattn::sm80 {

struct DecodeConfig {
  static constexpr int kStages = 3;

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = true;  // has softcap, ALiBi and sinks
  int tile_keys;           // as many as fill 99 KB

  [[nodiscard]] constexpr plan::TileShape tile() const { return {plan::Decoding::kRows, tile_keys}; }
};

inline constexpr DecodeConfig kDecode64{.head_size = 64, .value_size = 64, .tile_keys = 128};
inline constexpr DecodeConfig kDecode128{.head_size = 128, .value_size = 128, .tile_keys = 64};
inline constexpr DecodeConfig kDecode192{.head_size = 192, .value_size = 128, .tile_keys = 48};
inline constexpr DecodeConfig kDecode256{.head_size = 256, .value_size = 256, .tile_keys = 32};

// Instantiated by cmake/Kernels.cmake.
template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
cuda::KernelImage decode_kernel();

}  // namespace spanattn::sm80

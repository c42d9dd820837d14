// The configurations of the backward kernel for listed keys, which serve sm90 too. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::sm80 {

struct ListedBackwardConfig {
  static constexpr int kWarps = 4;
  static constexpr int kTileKeys = kWarps * cuda::kWarpRows;

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  int residents;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    return {.backends = {SPANATTN_SM90, SPANATTN_SM80},
            .pass = Pass::kBackward,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .options = {"softcap", "sinks"},
            .key_sources = {KeySource::kListed},
            .is_general = true,
            .tile = {cuda::kWarpRows, kTileKeys},
            .shared_kib = shared_kib,
            .threads = kWarps * cuda::kWarpSize,
            .residents = residents,
            .dq_layout = DqLayout::kSixteens};
  }
};

inline constexpr ListedBackwardConfig kListedBackward64{
    .head_size = 64, .value_size = 64, .residents = 3, .shared_kib = 20};
inline constexpr ListedBackwardConfig kListedBackward128{
    .head_size = 128, .value_size = 128, .residents = 2, .shared_kib = 40};
inline constexpr ListedBackwardConfig kListedBackward256{
    .head_size = 256, .value_size = 256, .residents = 1, .shared_kib = 80};

}  // namespace spanattn::sm80

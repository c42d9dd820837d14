// The configuration of the kernel for wide heads. It is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::sm80 {

struct LatentConfig {
  static constexpr int kRows = 32;
  static constexpr int kTileKeys = 32;
  static constexpr int kColumnShares = 4;
  static constexpr int kThreads = kRows / cuda::kWarpRows * kColumnShares * cuda::kWarpSize;

  int head_size = cuda::kLatentHeadSize;  // smaller ones are filled with zeros on load
  int value_size = cuda::kLatentValueSize;
  int shared_kib = 89;  // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    Kernel row = cuda::latent_row(SPANATTN_SM80, {kRows, kTileKeys});
    row.shared_kib = shared_kib;
    row.threads = kThreads;
    return row;
  }
};

inline constexpr LatentConfig kLatent{};

}  // namespace spanattn::sm80

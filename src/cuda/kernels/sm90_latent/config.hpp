// The configurations of the kernel for wide heads. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"

namespace spanattn::sm90 {

struct LatentConfig {
  static constexpr int kRows = 64;
  static constexpr int kTileKeys = 64;

  int head_size = cuda::kLatentHeadSize;  // smaller ones are filled with zeros on load
  int value_size = cuda::kLatentValueSize;
  bool takes_values_from_keys;
  bool has_bytes = false;  // which the consumers widen; a kernel with its own values serves 8 and 16 bits alike
  int shared_kib = 227;    // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    Kernel row = cuda::latent_row(SPANATTN_SM90, {kRows, kTileKeys});
    row.takes_values_from_keys = takes_values_from_keys;
    if (takes_values_from_keys) row.key_dtypes = {has_bytes ? KeyDtype::kE4m3 : KeyDtype::kAsQueries};
    row.shared_kib = shared_kib;
    row.threads = 3 * 128;
    return row;
  }
};

inline constexpr LatentConfig kLatent{.takes_values_from_keys = true};
inline constexpr LatentConfig kLatentBytes{.takes_values_from_keys = true, .has_bytes = true};
inline constexpr LatentConfig kLatentOwnValues{.takes_values_from_keys = false};

}  // namespace spanattn::sm90

// The 8-bit forward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::sm80 {

struct EightBitConfig {
  int head_size;  // smaller ones are filled with zeros
  int value_size = head_size;
  bool has_fp8 = false;  // for P and V, which otherwise keep 16 bits
  Purpose purpose = Purpose::kAny;
  int fragments = 1;  // of 16 queries, for each warp
  int residents = 1;  // blocks on a multiprocessor
  int shared_kib;     // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    Kernel kernel = cuda::eight_bit_row(SPANATTN_SM80, head_size, has_fp8);
    kernel.purpose = purpose;
    kernel.shared_kib = shared_kib;
    kernel.threads = kernel.tile.queries / (fragments * cuda::kWarpRows) * cuda::kWarpSize;
    kernel.residents = residents;
    return kernel;
  }
};

inline constexpr EightBitConfig kFp8Head64{.head_size = 64, .has_fp8 = true, .shared_kib = 42};
inline constexpr EightBitConfig kFp8Head128{.head_size = 128, .has_fp8 = true, .shared_kib = 82};

inline constexpr EightBitConfig kInt8Head64{.head_size = 64, .fragments = 2, .residents = 2, .shared_kib = 34};
inline constexpr EightBitConfig kInt8Head128{.head_size = 128, .shared_kib = 66};
inline constexpr EightBitConfig kInt8Head128Large{
    .head_size = 128, .purpose = Purpose::kLargeMemory, .fragments = 2, .residents = 2, .shared_kib = 66};

}  // namespace spanattn::sm80

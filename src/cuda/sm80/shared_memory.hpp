#pragma once

#include "cuda/kernel_image.hpp"

namespace spanattn::sm80 {

using cuda::Purpose;

// The most that a block can have: 99 KB at compute capability 8.6, 8.9 and 12.x, and at least 163 KB at the others.
constexpr int shared_bytes_for(Purpose purpose) { return (purpose == Purpose::kLargeMemory ? 163 : 99) * 1024; }

constexpr bool fits(Purpose purpose, int block_bytes, int residents) {
  constexpr int kSystemBytes = 1024;  // for each block
  return residents * (block_bytes + kSystemBytes) <= shared_bytes_for(purpose) + kSystemBytes;
}

}  // namespace spanattn::sm80

// A tile of 16-bit values in shared memory, laid out so that eight rows of a column fill different banks.
#pragma once

#include <spanattn/spanattn.h>

#include <cstddef>

#include "cuda/tile/layout.hpp"
#include "cuda/tile/teams.cuh"

namespace spanattn::cuda {

template <spanattn_dtype kDtype>
constexpr ptx::Element element_of() {
  static_assert(kDtype == SPANATTN_BFLOAT16 || kDtype == SPANATTN_FLOAT16);
  return kDtype == SPANATTN_BFLOAT16 ? ptx::Element::kBfloat16 : ptx::Element::kFloat16;
}

SPANATTN_HD constexpr int dtype_of(ptx::Element element) {
  return element == ptx::Element::kBfloat16 ? SPANATTN_BFLOAT16 : SPANATTN_FLOAT16;
}

// Panels of kRows x 64, of which the last may be partly unused. In row r, the 16-byte chunk c lies at position
// c ^ (r % 8).
template <int kRows, int kColumns>
struct alignas(128) SwizzledTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  std::byte bytes[kBytes];

  SPANATTN_DEVICE uint32_t address(int panel = 0, int row = 0) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes + row * kRowBytes;
  }

  SPANATTN_DEVICE const uint4& chunk(int row, int index) const {
    return *reinterpret_cast<const uint4*>(bytes + index / 8 * kPanelBytes + row * kRowBytes +
                                           (index % 8 ^ row % 8) * 16);
  }

  SPANATTN_DEVICE uint2 half_chunk(int row, int index) const {
    return reinterpret_cast<const uint2*>(&chunk(row, index / 2))[index % 2];
  }

  SPANATTN_DEVICE void clear_row(int row) {
#pragma unroll 1
    for (int n = 0; n < 8 * kPanels; ++n)
      reinterpret_cast<uint4*>(bytes + n / 8 * kPanelBytes + row * kRowBytes)[n % 8] = {};
  }

  // A lane's address for load_matrix and store_matrix, of 16 rows and the step-th 16 columns.
  SPANATTN_DEVICE uint32_t matrix_address(int first_row, int step, int lane = WarpTeam::member()) const {
    return moved(address(0, first_row + (lane & 15)) + (lane >> 4 ^ (lane & 7)) * 16, 2 * step);
  }

  // An address, some chunks to the right. Their count must share no bit with the index of the chunk that it is in.
  SPANATTN_DEVICE static uint32_t moved(uint32_t address, int chunks) {
    return (address ^ (chunks & 7) * 16) + (chunks >> 3) * kPanelBytes;
  }
};

}  // namespace spanattn::cuda

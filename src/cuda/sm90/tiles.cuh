// Tiles in shared memory: loading them, and multiplying by them.
#pragma once

#include "cuda/common/fragments.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/layout.hpp"

namespace spanattn::sm90 {

using cuda::Accumulator;
using cuda::Operand;
using cuda::WarpTeam;
using plan::Interval;
using ptx::Element;

// Where a tile starts in a map of tensor_map.hpp.
struct TilePosition {
  int batch;
  int head;
  int row;
  int origin = 0;

  SPANATTN_DEVICE ptx::Coordinates box(int panel) const { return {panel * kPanelColumns, row, origin, head, batch}; }

  // In a clipping map: the same tile from `rows` rows further down.
  SPANATTN_DEVICE TilePosition below(int rows) const {
    return {batch, head, lesser(row + rows, 0), origin + greater(row + rows, 0)};
  }
};

// Panels of kRows x 64 16-bit values. In row r, the 16-byte chunk c lies at position c ^ (r % 8).
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  std::byte bytes[kBytes];

  SPANATTN_DEVICE uint32_t address(int panel = 0, int row = 0) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes + row * kRowBytes;
  }

  SPANATTN_DEVICE uint4 chunk(int row, int index) const {
    return *reinterpret_cast<const uint4*>(bytes + index / 8 * kPanelBytes + row * kRowBytes +
                                           (index % 8 ^ row % 8) * 16);
  }

  SPANATTN_DEVICE void clear_row(int row) {
#pragma unroll 1
    for (int n = 0; n < 8 * kPanels; ++n)
      reinterpret_cast<uint4*>(bytes + n / 8 * kPanelBytes + row * kRowBytes)[n % 8] = {};
  }

  // A lane's address for load_matrix and store_matrix, of 16 rows and the step-th 16 columns.
  SPANATTN_DEVICE uint32_t matrix_address(int first_row, int step) const {
    const int lane = WarpTeam::rank();
    const uint32_t first = address(0, first_row + lane % 16) + (lane / 16 ^ lane % 8) * 16;
    return (first ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }

  SPANATTN_DEVICE ptx::Descriptor descriptor(int first_row = 0) const {
    return ptx::Descriptor::at(address(0, first_row), kPanelBytes);
  }
  SPANATTN_DEVICE static constexpr uint32_t column_step_bytes(int step) {
    return step / 4 * kPanelBytes + step % 4 * 32;
  }
  SPANATTN_DEVICE static constexpr uint32_t row_step_bytes(int step) { return step * 16 * kRowBytes; }

  // By one thread of each of kBlocks blocks: each loads its share of the rows for all.
  template <int kBlocks>
  SPANATTN_DEVICE void load(const CUtensorMap& map, TilePosition from, int block, ptx::Barrier& landed) {
    const int first_row = block * (kRows / kBlocks);
    landed.arrive_expecting(kBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if constexpr (kBlocks == 1) {
        ptx::tma_load(map, from.box(panel), address(panel), landed);
      } else {
        ptx::tma_multicast(map, from.below(first_row).box(panel), address(panel, first_row), landed,
                           (1 << kBlocks) - 1);
      }
    }
  }
};

// A warpgroup's 64 rows of a shared tile, as the left side of a product.
template <int kRows, int kColumns>
struct SharedRows {
  const SharedTile<kRows, kColumns>& tile;
  int first_row;
};

template <int kColumns>
SPANATTN_DEVICE auto& step_of(const Operand<kColumns>& left, int step) {
  return left.steps[step];
}

template <int kRows, int kColumns>
SPANATTN_DEVICE ptx::Descriptor step_of(SharedRows<kRows, kColumns> left, int step) {
  return left.tile.descriptor(left.first_row) + left.tile.column_step_bytes(step);
}

// Starts result = left right^T. Nothing may touch `result` or `left` until wgmma_wait has passed it.
template <Element kElement, class Left, int kRows, int kColumns>
SPANATTN_DEVICE void issue_product_transposed(Accumulator<kRows>& result, const Left& left,
                                              const SharedTile<kRows, kColumns>& right) {
  const ptx::Descriptor first = right.descriptor();
  ptx::pin(result.values);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    ptx::wgmma<kElement, false>(result.values, step_of(left, step), first + right.column_step_bytes(step), step > 0);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

// Starts result += left right.
template <Element kElement, int kRows, int kColumns>
SPANATTN_DEVICE void issue_product(Accumulator<kColumns>& result, Operand<kRows>& left,
                                   const SharedTile<kRows, kColumns>& right) {
  const ptx::Descriptor first = right.descriptor();
  ptx::pin(result.values);
  ptx::pin(left.steps);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    ptx::wgmma<kElement, true>(result.values, left.steps[step], first + right.row_step_bytes(step), true);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

// Starts result = left^T right, for as many of right's columns as the result has, within one panel.
template <Element kElement, int kWidth, int kRows, int kColumns>
SPANATTN_DEVICE void issue_transposed_product(Accumulator<kWidth>& result, const SharedTile<kRows, kGroupRows>& left,
                                              const SharedTile<kRows, kColumns>& right, int first_column) {
  const ptx::Descriptor columns = right.descriptor() + right.column_step_bytes(first_column / 16);
  ptx::pin(result.values);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    ptx::wgmma<kElement, true, true>(result.values, left.descriptor() + left.row_step_bytes(step),
                                     columns + right.row_step_bytes(step), step > 0);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

}  // namespace spanattn::sm90

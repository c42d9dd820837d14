// Tiles in shared memory: loading them, and multiplying by them.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/fragments.cuh"
#include "cuda/tile/swizzled_tile.cuh"
#include "cuda/tile/wgmma_layout.hpp"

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

// One of kParts equal shares of a tile's columns. One product can span a share if that is a panel, or part of one, and
// then at most one more. So a partly unused panel is shared out as if it were full.
template <int kColumns, int kParts = 1>
struct ColumnShare {
  static constexpr int kCount = kParts == 1 ? kColumns : ceil_div(kColumns, kPanelColumns) * kPanelColumns / kParts;
  int part = 0;

  SPANATTN_DEVICE int column(int own) const {
    if (kParts == 1) return own;
    if (own < kPanelColumns) return part * lesser(kCount, kPanelColumns) + own;
    return kParts * kPanelColumns + part * (kCount - kPanelColumns) + own - kPanelColumns;
  }
};

// Makes what the warp wrote to shared memory visible to the TMA and wgmma instructions that follow.
SPANATTN_DEVICE void publish_staged() {
  ptx::fence_async_proxy();
  __syncwarp();
}

// Until the warp may write again where its copies to global memory came from.
SPANATTN_DEVICE void await_buffer() {
  ptx::await_stores_read();
  __syncwarp();
}

// TMA and wgmma take a row's place in the swizzle from its address.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile : cuda::SwizzledTile<kRows, kColumns> {
  using Base = cuda::SwizzledTile<kRows, kColumns>;
  using Base::address, Base::kBytes, Base::kPanelBytes, Base::kPanels, Base::kRowBytes;

  SPANATTN_DEVICE ptx::Descriptor descriptor(int first_row = 0) const {
    return ptx::Descriptor::at(address(0, first_row), kPanelBytes);
  }
  template <int kParts>
  SPANATTN_DEVICE ptx::Descriptor descriptor(ColumnShare<kColumns, kParts> share) const {
    const uint32_t first = column_step_bytes(share.column(0) >> 4);
    const bool has_gap = kParts > 1 && share.kCount > kPanelColumns;
    return ptx::Descriptor::at(address() + first,
                               has_gap ? column_step_bytes(share.column(kPanelColumns) >> 4) - first : kPanelBytes);
  }
  SPANATTN_DEVICE static constexpr uint32_t column_step_bytes(uint32_t step) {
    return step / 4 * kPanelBytes + step % 4 * 32;
  }
  SPANATTN_DEVICE static constexpr uint32_t row_step_bytes(int step) { return step * 16 * kRowBytes; }

  // Into L2.
  SPANATTN_DEVICE static void prefetch(const CUtensorMap& map, TilePosition from) {
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) ptx::tma_prefetch(map, from.box(panel));
  }

  // By one thread of each of kBlocks blocks: each loads its share of the rows for all. The boxes hold `rows` in all.
  template <int kBlocks>
  SPANATTN_DEVICE void load(const CUtensorMap& map, TilePosition from, int block, ptx::Barrier& landed,
                            int rows = kRows) {
    const int first_row = block * (kRows / kBlocks);
    landed.arrive_expecting(rows * kPanels * kRowBytes);
#pragma unroll 1  // each box takes eight of the few uniform registers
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

// Starts result = left right^T, or +=. Nothing may touch `result` or `left` until wgmma_wait has passed it.
template <Element kElement, class Left, int kRows, int kColumns>
SPANATTN_DEVICE void issue_product_transposed(Accumulator<kRows>& result, const Left& left,
                                              const SharedTile<kRows, kColumns>& right, bool adds = false) {
  const ptx::Descriptor first = right.descriptor();
  ptx::pin(result.values);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    ptx::wgmma<kElement, false>(result.values, step_of(left, step), first + right.column_step_bytes(step),
                                adds || step > 0);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

// One step of the same product by one warp, at once and to the same bits.
template <Element kElement, int kRows, int kColumns>
SPANATTN_DEVICE void add_product_transposed_alone(Accumulator<kRows>& result, const uint32_t (&left)[4],
                                                  const SharedTile<kRows, kColumns>& right, int step) {
  const int lane = ptx::lane_afresh();
#pragma unroll
  for (int n = 0; n < kRows / 16; ++n) {
    uint32_t quarters[4];
    ptx::load_matrix(quarters, right.matrix_address(16 * n, step, lane));
    const uint32_t columns[] = {quarters[0], quarters[2], quarters[1], quarters[3]};
    ptx::mma<kElement>(result.values + 8 * n, left, columns);
    ptx::mma<kElement>(result.values + 8 * n + 4, left, columns + 2);
  }
}

// Starts result += left right, or =, for a share of right's columns.
template <Element kElement, int kRows, int kColumns, int kParts = 1>
SPANATTN_DEVICE void issue_product(Accumulator<ColumnShare<kColumns, kParts>::kCount>& result, Operand<kRows>& left,
                                   const SharedTile<kRows, kColumns>& right, ColumnShare<kColumns, kParts> share = {},
                                   bool adds = true) {
  const ptx::Descriptor first = right.descriptor(share);
  ptx::pin(result.values);
  ptx::pin(left.steps);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    ptx::wgmma<kElement, true>(result.values, left.steps[step], first + right.row_step_bytes(step), adds || step > 0);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

// Starts result = left^T right, for a panel of left's columns and a share of right's.
template <Element kElement, int kRows, int kLeftColumns, int kColumns, int kParts>
SPANATTN_DEVICE void issue_transposed_product(Accumulator<ColumnShare<kColumns, kParts>::kCount>& result,
                                              const SharedTile<kRows, kLeftColumns>& left, int left_panel,
                                              const SharedTile<kRows, kColumns>& right,
                                              ColumnShare<kColumns, kParts> share) {
  const ptx::Descriptor panel = left.descriptor() + left_panel * left.kPanelBytes;
  const ptx::Descriptor columns = right.descriptor(share);
  ptx::pin(result.values);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    ptx::wgmma<kElement, true, true>(result.values, panel + left.row_step_bytes(step),
                                     columns + right.row_step_bytes(step), step > 0);
  }
  ptx::wgmma_commit();
  ptx::pin(result.values);
}

}  // namespace spanattn::sm90

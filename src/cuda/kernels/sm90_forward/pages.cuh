// Loading a tile of K or V from a paged cache, by one thread.
#pragma once

#include "cuda/kernels/sm90_forward/shared.cuh"

namespace spanattn::sm90 {

class PagedTile {
 public:
  SPANATTN_DEVICE PagedTile(const Pages& pages, const plan::Sequence& sequence, int first_key)
      : pages_(pages), sequence_(sequence.index) {
    const auto slot = static_cast<int>(lesser<uint32_t>(pages.slot_of(sequence, first_key), pages.capacity - 1));
    column_ = pages.size.divide(slot);
    token_ = slot - column_ * pages.size.value();
  }

  template <int kRows, int kColumns>
  SPANATTN_DEVICE void load(SharedTile<kRows, kColumns>& tile, const PageMaps& maps, int head, int empty_rows,
                            ptx::Barrier& landed) {
    // NOLINTBEGIN(bugprone-infinite-loop): load_box() moves the row
    int row = 0;
    const auto load_box = [&](int height, TilePosition from) {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel)
        ptx::tma_load(maps.of[height], from.box(panel), tile.address(panel, row), landed);
      row += maps.heights[height];
    };
    const auto load_until = [&](int end, int page, int token) {
      const int origin = token - row;
#pragma unroll 1
      while (row < end)
        load_box(end - row >= maps.heights[0] ? 0 : end - row >= maps.heights[1] ? 1 : 2, {page, head, origin + row});
    };

    landed.arrive_expecting(tile.kBytes);
    load_until(empty_rows, 0, -kRows);  // rows before a page's first read as zeros
    const int size = pages_.size.value();
    const int last_column = pages_.size.divide(pages_.capacity - 1);
#pragma unroll 1
    for (; row < kRows; token_ = 0) {
      // One at a time, pages of 16 would take twice as long as the consumers do.
      if (token_ == 0 && size <= (kRows - row) / kBatch && pages_.table && last_column - column_ >= kBatch - 1) {
        const uint32_t* entries = entry(column_);
        int found[kBatch];
#pragma unroll
        for (int n = 0; n < kBatch; ++n) found[n] = pages_.page_inside(entries[n * words(pages_.table.stride)]);
#pragma unroll
        for (const int page : found) load_box(0, {page, head, 0});
        column_ += kBatch;
      } else {
        const int page = pages_.page_inside(pages_.table ? *entry(lesser(column_++, last_column)) : sequence_);
        load_until(row + lesser(size - token_, kRows - row), page, token_);
      }
    }
    // NOLINTEND(bugprone-infinite-loop)
  }

 private:
  static constexpr int kBatch = 4;

  SPANATTN_DEVICE int64_t words(int64_t entries) const { return pages_.table.is_wide ? 2 * entries : entries; }
  SPANATTN_DEVICE const uint32_t* entry(int column) const {
    return static_cast<const uint32_t*>(pages_.table.data) + words(pages_.entry_index(sequence_, column));
  }

  const Pages& pages_;
  int sequence_;
  int column_;
  int token_;
};

}  // namespace spanattn::sm90

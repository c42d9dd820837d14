// Loading a tile of K or V from a paged cache, by one thread.
#pragma once

#include "cuda/sm90/forward/shared.cuh"

namespace spanattn::sm90 {

// Each page is looked up while the one before it is loaded, and the first before the tile has room.
class PagedTile {
 public:
  SPANATTN_DEVICE PagedTile(const Pages& pages, const plan::Sequence& sequence, int first_key)
      : pages_(pages), sequence_(sequence.index) {
    const auto slot = static_cast<int>(lesser<uint32_t>(pages.slot_of(sequence, first_key), pages.capacity - 1));
    token_ = slot - pages.size.divide(slot) * pages.size.value();
    page_slot_ = slot - token_;
    ask();
  }

  template <int kRows, int kColumns>
  SPANATTN_DEVICE void load(SharedTile<kRows, kColumns>& tile, const PageMaps& maps, int head, int empty_rows,
                            ptx::Barrier& landed) {
    landed.arrive_expecting(tile.kBytes);
    // Rows before a page's first read as zeros.
    TilePosition from{0, head, -kRows};
    int row = 0;
#pragma unroll 1
    for (int end = empty_rows; row < kRows; end = row + lesser(pages_.size.value() - from.row, kRows - row)) {
#pragma unroll 1
      for (int n = 0; row < end;) {
        if (end - row < maps.heights[n]) {
          ++n;
          continue;
        }
#pragma unroll
        for (int panel = 0; panel < tile.kPanels; ++panel)
          ptx::tma_load(maps.of[n], from.box(panel), tile.address(panel, row), landed);
        row += maps.heights[n];
        from.row += maps.heights[n];
      }
      if (row == kRows) return;
      from.batch = answer();
      from.row = token_;
      token_ = 0;
      // Past the capacity, the last page repeats.
      if (pages_.capacity - page_slot_ > pages_.size.value()) page_slot_ += pages_.size.value();
      ask();
    }
  }

 private:
  // Only loads, and in halves: widening the entry would wait for it.
  SPANATTN_DEVICE void ask() {
    if (!pages_.table) return;
    const int is_wide = pages_.table.is_wide ? 1 : 0;
    const int64_t index = pages_.entry_index(sequence_, pages_.size.divide(page_slot_));
    const int32_t* words = static_cast<const int32_t*>(pages_.table.data) + (index << is_wide);
    low_ = words[0];
    high_ = words[is_wide];
  }

  SPANATTN_DEVICE int answer() const {
    const int64_t entry = pages_.table.is_wide ? int64_t{high_} << 32 | static_cast<uint32_t>(low_) : low_;
    return pages_.nearest_page(pages_.table ? entry : sequence_);
  }

  const Pages& pages_;
  int sequence_;
  int page_slot_;  // the first of the page that was asked for
  int token_;
  int32_t low_ = 0;
  int32_t high_ = 0;
};

}  // namespace spanattn::sm90

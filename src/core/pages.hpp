// Where a sequence's keys lie in a paged cache. Whatever the caller's numbers, a place is inside the cache.
#pragma once

#include "plan/divisor.hpp"
#include "plan/geometry.hpp"

namespace spanattn {

// How many of a tile's keys, from `first_key` on, lie before the first that the band shows to the region's queries.
// Their pages may have been freed and hold NaN, which a weight of zero would not cancel, so they must not be loaded.
SPANATTN_HD int keys_before_band(const plan::Region& region, int first_key) {
  return clamp_to(int64_t{region.queries.begin} + region.lower - first_key, 0, plan::kMaxTokens);
}

// k and v are [pages, page size, heads, size]. A sequence's slots count through the pages of its row of the table.
struct Pages {
  struct Place {
    int page;
    int token;
  };

  int count = 0;     // of the cache's pages; 0 unless the call is paged and has room for a key
  int capacity = 0;  // a sequence's slots
  Divisor size;
  plan::Integers table;  // its first row; without one, sequence s has page s alone
  int64_t row_stride = 0;
  plan::Integers first_slots;

  SPANATTN_HD explicit operator bool() const { return count > 0; }

  // Key j of a sequence, counted from plan::Sequence::whole_keys.begin, is in slot first_slot() + j.
  [[nodiscard]] SPANATTN_HD int first_slot(int sequence) const {
    return first_slots ? clamp_to(first_slots[sequence], 0, capacity) : 0;
  }

  // `key` counts along the call's axis. One before the sequence's first wraps around.
  [[nodiscard]] SPANATTN_HD uint32_t slot_of(const plan::Sequence& sequence, int key) const {
    return static_cast<uint32_t>(first_slot(sequence.index)) + (key - sequence.whole_keys.begin);
  }

  // As the caller gave it.
  [[nodiscard]] SPANATTN_HD int64_t entry(int sequence, int column) const {
    if (!table) return sequence;
    return plan::Integers{table.data, 1, table.is_wide}[entry_index(sequence, column)];
  }
  [[nodiscard]] SPANATTN_HD int64_t entry_index(int sequence, int column) const {
    return sequence * row_stride + column * table.stride;
  }

  // For reading. A page out of range may be any other, so the low word of a 64-bit entry is as good.
  [[nodiscard]] SPANATTN_HD int page_inside(uint32_t entry) const {
    return static_cast<int>(lesser<uint32_t>(entry, count - 1));
  }

  // For reading. A slot past the capacity is the last.
  [[nodiscard]] SPANATTN_HD Place place(int sequence, uint32_t slot) const {
    const auto inside = static_cast<int>(lesser<uint32_t>(slot, capacity - 1));
    const int column = size.divide(inside);
    return {page_inside(static_cast<uint32_t>(entry(sequence, column))), inside - column * size.value()};
  }
};

}  // namespace spanattn

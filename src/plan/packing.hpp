// Filling a forward tile's rows with the same queries of several heads, which then share each key that is read.
#pragma once

#include <bit>

#include "plan/host_device.hpp"

namespace spanattn::plan {

// `queries` are each sequence's, or if they vary their mean.
inline double count_query_tiles(int queries, bool queries_vary, int tile_queries) {
  return queries_vary ? greater(1.0 * queries / tile_queries + 0.5, 1.0) : ceil_div(queries, tile_queries);
}

// Each head has a whole number of fragments, so what works on one fragment sees a single head. The plan is made for
// tiles of one head's queries.
struct PackedHeads {
  static constexpr int kRows = 128;  // of the kernels that pack
  static constexpr int kMost = 8;

  int count = 1;
  int query_bits = 16;  // a head has 2 to this power of the rows, or all

  // Of the counts that divide a key head's query heads, that which takes the fewest tiles, if it saves enough of them.
  static PackedHeads choose(int heads_per_key_head, int queries, bool queries_vary, double least_saving) {
    const auto cost = [&](PackedHeads packed) {
      return count_query_tiles(queries, queries_vary, packed.queries(kRows)) / packed.count;
    };
    PackedHeads best;
    for (int count = 2; count <= kMost; ++count) {
      const PackedHeads packed{count, std::countr_zero(kRows / std::bit_ceil(static_cast<unsigned>(count)))};
      if (heads_per_key_head % count == 0 && cost(packed) < cost(best) * (1 - least_saving)) best = packed;
    }
    return best;
  }

  [[nodiscard]] SPANATTN_HD int queries(int tile_rows) const { return lesser(tile_rows, 1 << query_bits); }

  // A row's head and query, counted from the item's first. Rows that no head has get the last head, and a query past
  // the end.
  [[nodiscard]] SPANATTN_HD int head_at(int row) const { return lesser(row >> query_bits, count - 1); }
  [[nodiscard]] SPANATTN_HD int query_at(int row) const { return row - (head_at(row) << query_bits); }
};

}  // namespace spanattn::plan

// Which sequences find each query's delta = sum(P dP) from their scores, at the price of two more products.
//
// The others take it from sum(dO * out), and so inherit the rounding of `out`. Where one key has most of a row's
// weight, that is no small part of dS = P (dP - delta). Over many rows of many keys it averages to about 0.6 of the
// error that a gradient may have, but not over a few rows, nor where every row has a few keys.
#pragma once

#include "core/problem.hpp"

namespace spanattn {

struct ExactDeltas {
  static constexpr int kFewKeys = 16;
  static constexpr int kMostKeys = 8192;
  static constexpr int kLeastQueries = 32;  // fewer cost as much

  int64_t most_cells = 1 << 21;  // of a sequence, over all heads

  // Without lse_parts, `out` may be merged over other keys.
  static bool can_serve(const Problem& problem) {
    return problem.q.dtype != SPANATTN_FLOAT32 && problem.lse_parts.data != nullptr;
  }

  // A sequence and its band as the backward pass has them, transposed.
  [[nodiscard]] SPANATTN_HD bool serves(const plan::Region& transposed, int heads) const {
    const auto keys = lesser<int64_t>(transposed.queries.size(), int64_t{transposed.upper} - transposed.lower + 1);
    const int64_t rows = int64_t{greater(transposed.keys.size(), +kLeastQueries)} * heads;
    return keys <= kFewKeys || (keys <= kMostKeys && rows <= most_cells / keys);
  }
};

}  // namespace spanattn

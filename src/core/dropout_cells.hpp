// Which cells of a tensor-core fragment dropout keeps. Each lane draws whole blocks' bits, and the lanes then trade
// them, since a tile may start anywhere in a block and the backward pass holds the blocks transposed.
#pragma once

#include "core/dropout.hpp"
#include "plan/cells.hpp"

namespace spanattn {

// A warp's 16 rows of kColumns. They are queries, or with kByKeys keys, and like the columns count from the start of
// the sequence.
template <int kColumns, bool kByKeys>
struct DropoutFragment {
  uint64_t seed;
  uint32_t threshold;
  int sequence;
  int head;
  int first_row;
  int first_column;  // which lies in the tile's column `empty_columns`
  int empty_columns;

  // `share(draw)` returns what has `own`, which is draw(lane), and `of(word, another lane)`, a word of that lane's.
  template <class Share>
  [[nodiscard]] SPANATTN_HD plan::CellBits kept(int lane, const Share& share) const {
    plan::CellBits kept;
    int row_block = first_row >> 4;
    int start = 0;  // of the drawn columns, from the first column's block
    // Once, unless rows or columns start inside a block.
    SPANATTN_NO_UNROLL
    while (row_block <= (first_row + 15) >> 4) {
      const int skew = (first_column & 15) - empty_columns - start;
      const auto drawn = share([&](int by) { return draw(row_block, (first_column + start) >> 4, by); });
      if (!kByKeys && skew == 0 && (first_row & 15) == 0) return drawn.own;
      kept = kept | trade(row_block, skew, lane, drawn);
      start = skew > 0 ? kColumns : 0;
      if (start == 0) ++row_block;
    }
    return kept;
  }

  [[nodiscard]] SPANATTN_HD DropoutDraw draw_block(int row_block, int column_block, int lane) const {
    return kByKeys ? DropoutDraw::of(seed, sequence, head, column_block, lane % 8, row_block, lane / 8)
                   : DropoutDraw::of(seed, sequence, head, row_block, lane / 4, column_block, lane % 4);
  }

 private:
  // A word for each half of the block's rows, with four bits for each block of columns.
  [[nodiscard]] SPANATTN_HD plan::CellBits draw(int row_block, int first_block, int lane) const {
    constexpr int kNextEight = kByKeys ? 1 : 2;  // how many words further on a draw has a block's next eight columns
    plan::CellBits dropped;
    SPANATTN_UNROLL
    for (int block = kColumns / 16 - 1; block >= 0; --block) {
      const DropoutDraw drawn = draw_block(row_block, first_block + block, lane);
      SPANATTN_UNROLL
      for (int n = 0; n < 4; ++n) {
        const uint32_t word = drawn.words[n % 2 * (3 - kNextEight) + (n < 2 ? kNextEight : 0)];
        dropped.rows[n % 2] = append_sign(dropped.rows[n % 2], (word >> 16) - threshold);
        dropped.rows[n % 2] = append_sign(dropped.rows[n % 2], low_half_minus(word, threshold));
      }
    }
    return {{~dropped.rows[0] & low_bits(kColumns / 4), ~dropped.rows[1] & low_bits(kColumns / 4)}};
  }

  // The tile's first column is column `skew` of the draw. Cells outside the draw get no bits.
  template <class Drawn>
  [[nodiscard]] SPANATTN_HD plan::CellBits trade(int row_block, int skew, int lane, const Drawn& drawn) const {
    const int row = first_row + lane / 4;
    uint32_t halves[2] = {0, 0};
    SPANATTN_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int column = 2 * (lane % 4) + n % 2 + skew;
      const uint32_t bits = kByKeys ? drawn.of(n / 2, (row & 6) * 4 + (column & 7)) >> (row & 1)
                                    : drawn.of(n / 2, (row & 7) * 4 + (column & 7) / 2) >> (column & 1);
      // The even bits now hold every eighth column.
      halves[n / 2] |= static_cast<uint32_t>(uint64_t{bits & 0x55555555U} << (4 + n % 2 - 2 * (column >> 3)) >> 4);
    }
    const auto bits_of = [&](int own) { return own >> 4 != row_block ? 0 : (own & 8) == 0 ? halves[0] : halves[1]; };
    return {{bits_of(row), bits_of(row + 8)}};
  }
};

}  // namespace spanattn

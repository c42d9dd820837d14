// A dense mask -> one bit a cell, and what each square of 32 x 32 cells holds.
#pragma once

#include <cfloat>

#include "plan/numbers.hpp"

namespace spanattn::plan {

inline constexpr int kSquareSide = 32;

// An axis that the mask is shared over has size 1. An index past an axis reads its last entry.
struct DenseBits {
  static constexpr uint8_t kShowsCells = 1;
  static constexpr uint8_t kIsPartial = 2;  // it hides a cell, or adds to one

  int batch = 0;
  int heads = 0;
  int queries = 0;
  int keys = 0;
  uint32_t* words = nullptr;   // [batch, heads, words of keys, queries], so that neighbouring lanes read together
  uint8_t* squares = nullptr;  // [batch, heads, squares of queries, words of keys]

  [[nodiscard]] SPANATTN_HD int key_words() const { return ceil_div(keys, kSquareSide); }
  [[nodiscard]] SPANATTN_HD int query_squares() const { return ceil_div(queries, kSquareSide); }
  [[nodiscard]] SPANATTN_HD int64_t planes() const { return int64_t{batch} * heads; }
  [[nodiscard]] SPANATTN_HD int64_t square_count() const { return planes() * query_squares() * key_words(); }
  [[nodiscard]] SPANATTN_HD int64_t plane(int b, int head) const {
    return int64_t{lesser(b, batch - 1)} * heads + lesser(head, heads - 1);
  }

  [[nodiscard]] SPANATTN_HD uint32_t& word(int64_t plane, int query, int index) const {
    return words[(plane * key_words() + greater(0, lesser(index, key_words() - 1))) * queries +
                 lesser(query, queries - 1)];
  }
  [[nodiscard]] SPANATTN_HD uint8_t& square(int64_t plane, int row, int index) const {
    return squares[(plane * query_squares() + lesser(row, query_squares() - 1)) * key_words() +
                   lesser(index, key_words() - 1)];
  }

  // The 32 cells from any key on. Those before key 0 are arbitrary.
  [[nodiscard]] SPANATTN_HD uint32_t cells_from(int64_t plane, int query, int key) const {
    const uint64_t both = uint64_t{word(plane, query, (key >> 5) + 1)} << 32 | word(plane, query, key >> 5);
    return static_cast<uint32_t>(both >> (key & 31));
  }
};

// A row or a column of a square.
struct DenseLine {
  uint32_t shown = 0;
  bool adds = false;  // a shown cell is not zero

  [[nodiscard]] SPANATTN_HD uint8_t state() const {
    return (shown != 0 ? DenseBits::kShowsCells : 0) | (shown != ~0U || adds ? DenseBits::kIsPartial : 0);
  }

  SPANATTN_HD void take(int bit, uint8_t is_shown) { shown |= (is_shown != 0 ? 1U : 0U) << bit; }
  SPANATTN_HD void take(int bit, Bfloat16 value) { take(bit, static_cast<float>(value), -0x1.FEp127F); }
  SPANATTN_HD void take(int bit, Float16 value) { take(bit, static_cast<float>(value), -0x1.FFCp15F); }
  SPANATTN_HD void take(int bit, float value) { take(bit, value, -FLT_MAX); }
  SPANATTN_HD void take(int bit, double value) { take(bit, value, -DBL_MAX); }

 private:
  // NaN hides nothing, and so reaches the result.
  template <class Number>
  SPANATTN_HD void take(int bit, Number value, Number lowest) {
    const bool is_hidden = value <= lowest;
    shown |= (is_hidden ? 0U : 1U) << bit;
    adds = adds || (!is_hidden && value != 0);
  }
};

struct DenseSquare {
  int64_t plane;
  int row;
  int word;

  // Neighbouring indices lie side by side along the keys, or else along the queries.
  SPANATTN_HD static DenseSquare at(const DenseBits& bits, int64_t index, bool keys_first) {
    const int inner = keys_first ? bits.key_words() : bits.query_squares();
    const int outer = keys_first ? bits.query_squares() : bits.key_words();
    const auto near = static_cast<int>(index % inner);
    const auto far = static_cast<int>(index / inner % outer);
    return {index / inner / outer, keys_first ? far : near, keys_first ? near : far};
  }

  [[nodiscard]] SPANATTN_HD DenseLine read(const CellTensor& mask, const DenseBits& bits, int line, bool is_row) const {
    const int query = lesser(row * kSquareSide + (is_row ? line : 0), bits.queries - 1);
    const int key = lesser(word * kSquareSide + (is_row ? 0 : line), bits.keys - 1);
    const int64_t first =
        mask.offset(static_cast<int>(plane / bits.heads), static_cast<int>(plane % bits.heads), query, key);
    const int64_t stride = is_row ? mask.key_stride : mask.query_stride;
    const int last = is_row ? bits.keys - 1 - key : bits.queries - 1 - query;
    const auto read_cells = [&](const auto* cells) {
      DenseLine result;
      cells += first;
      SPANATTN_UNROLL
      for (int n = 0; n < kSquareSide; ++n) result.take(n, cells[lesser(n, last) * stride]);
      return result;
    };
    if (mask.dtype == SPANATTN_BOOL) return read_cells(static_cast<const uint8_t*>(mask.data));
    return with_floats(mask.data, mask.dtype, read_cells);
  }
};

}  // namespace spanattn::plan

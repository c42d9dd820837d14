// A job's rows, a vector of them at a time.
#pragma once

#include "cpu/simd/operands.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// Lanes past `count` repeat the last row, which keeps their indices valid.
struct Lanes {
  Ints tokens;
  Ints heads;
  int count;
  int batch;

  [[nodiscard]] SPANATTN_INLINE Line line_of(const TokenTensor& tensor, int lane) const {
    return Line::of(tensor, batch, tokens[lane], heads[lane]);
  }
  [[nodiscard]] Lines lines_of(const TokenTensor& tensor) const {
    return {tensor, count, [&](int lane) { return line_of(tensor, lane); }};
  }

  // These two are for a float32 tensor with a number or two for each row. One that is absent holds zeros.
  [[nodiscard]] Floats read(const TokenTensor& tensor, int element = 0) const {
    float numbers[kLanes] = {};
    for (int lane = 0; lane < count && tensor.data != nullptr; ++lane) numbers[lane] = *number(tensor, lane, element);
    return load(numbers);
  }
  void write(const TokenTensor& tensor, int lane, float value, int element = 0) const {
    if (tensor.data != nullptr) *number(tensor, lane, element) = value;
  }

 private:
  [[nodiscard]] float* number(const TokenTensor& tensor, int lane, int element) const {
    return static_cast<float*>(tensor.data) + line_of(tensor, lane).offset + element * tensor.element_stride;
  }
};

class RowLanes {
 public:
  void assign(const Rows& rows) {
    rows_ = rows;
    for (int n = 0, row = 0; n < vectors(); ++n) {
      Lanes& lanes = lanes_[n];
      lanes.count = lesser(kLanes, rows.count() - row);
      lanes.batch = rows.sequence.batch;
      for (int lane = 0; lane < kLanes; ++lane, ++row) {
        const int own = lesser(row, rows.count() - 1);
        lanes.tokens[lane] = rows.tokens.begin + own / rows.heads.size();
        lanes.heads[lane] = rows.heads.begin + own % rows.heads.size();
      }
    }
  }

  [[nodiscard]] const Rows& rows() const { return rows_; }
  [[nodiscard]] int vectors() const { return ceil_div(rows_.count(), kLanes); }
  [[nodiscard]] int panels() const { return ceil_div(rows_.count(), kPanel); }
  [[nodiscard]] int vectors_in(int panel) const { return lesser(2, vectors() - 2 * panel); }
  [[nodiscard]] const Lanes& at(int panel, int v) const { return lanes_[2 * panel + v]; }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int n = 0; n < vectors(); ++n) visit(n / 2, n % 2, lanes_[n]);
  }

  // The tile's columns, counted from its first, outside which a panel sees nothing. They start on a whole word.
  [[nodiscard]] plan::Interval reach(const Tile& tile, int panel) const {
    if (tile.visible == nullptr) return {0, tile.columns.size()};
    ColumnBits seen = 0;
    const int last = at(panel, vectors_in(panel) - 1).tokens[kLanes - 1];
    for (int token = at(panel, 0).tokens[0]; token <= last; ++token) seen |= tile.visible[token - rows_.tokens.begin];
    if (seen == 0) return {};
    const auto low = static_cast<uint64_t>(seen);
    const auto high = static_cast<uint64_t>(seen >> 64);
    return {(low != 0 ? __builtin_ctzll(low) : 64 + __builtin_ctzll(high)) & ~1,
            high != 0 ? 128 - __builtin_clzll(high) : 64 - __builtin_clzll(low)};
  }

  // Of a tile's products: so many that give cells, and those that give sums of so many elements in all.
  [[nodiscard]] int count_blocks(const Tile& tile, int cell_products, int summed_size) const {
    int blocks = 0;
    for (int panel = 0; panel < panels(); ++panel) {
      const int columns = reach(tile, panel).size();
      if (columns > 0) blocks += blocks_in(cell_products * columns + summed_size, vectors_in(panel));
    }
    return blocks;
  }

 private:
  Rows rows_;
  Lanes lanes_[kTileRows / kLanes];
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

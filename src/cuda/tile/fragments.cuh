// A warp's 16 rows of a tile in registers, in the tensor cores' layout (see plan/cells.hpp).
#pragma once

#include <cmath>

#include "cuda/tile/teams.cuh"
#include "plan/cells.hpp"

namespace spanattn::cuda {

using ptx::Element;

// One number for each of a thread's two rows.
struct RowValues {
  float of[2];

  SPANATTN_DEVICE float& operator[](int row) { return of[row]; }
  SPANATTN_DEVICE float operator[](int row) const { return of[row]; }
};

// Of a cell with this bit in plan::CellBits, counted from the thread's first.
SPANATTN_DEVICE constexpr int column_of(int bit) { return bit / 2 * 8 + bit % 2; }

// Over the four lanes that share a row.
SPANATTN_DEVICE float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

SPANATTN_DEVICE float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// The left side of a product: 16-bit, four registers for each 16 columns.
template <int kColumns>
struct Operand {
  static constexpr int kSteps = kColumns / 16;
  uint32_t steps[kSteps][4];

  // What was rounded from an accumulator's value n.
  template <Element kElement>
  SPANATTN_DEVICE float at(int n) const {
    return ptx::unpack<kElement>(steps[n / 8][n / 2 % 4], n % 2 != 0);
  }

  SPANATTN_DEVICE void clear_all_but(plan::CellBits kept) {
#pragma unroll
    for (int n = 0; n < kColumns / 2; ++n) {
      const int row = n / (kColumns / 4);
      const int bit = n % (kColumns / 4);
      if ((kept.rows[row] >> bit & 1) == 0)
        steps[bit / 4][bit / 2 % 2 * 2 + row] &= bit % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
    }
  }
};

// The result of a product.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  // Calls `visit(value, row, its bit in CellBits)`.
  template <class Visit>
  SPANATTN_DEVICE void for_each(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) visit(values[n], n / 2 % 2, n / 4 * 2 + n % 2);
  }

  SPANATTN_DEVICE void scale_rows(RowValues factor) {
    for_each([&](float& value, int row, int) { value *= factor[row]; });
  }

  template <class Change>
  SPANATTN_DEVICE void change_all_but(plan::CellBits spared, const Change& change) {
    // Row by row, so that one instruction can turn several bits into predicates.
#pragma unroll
    for (int own_row = 0; own_row < 2; ++own_row) {
      for_each([&](float& value, int row, int bit) {
        if (row == own_row && (spared.rows[row] >> bit & 1) == 0) value = change(value);
      });
    }
  }

  // By selection, not addition: a hidden score may be anything.
  SPANATTN_DEVICE void hide_all_but(plan::CellBits visible, float hidden = -INFINITY) {
    change_all_but(visible, [&](float) { return hidden; });
  }

  SPANATTN_DEVICE void negate_all_but(plan::CellBits kept) {
    change_all_but(kept, [](float value) { return -value; });
  }

  // Of this thread's values.
  template <int kFirstColumns = kColumns>
  SPANATTN_DEVICE RowValues own_maxima() {
    // Two chains a row, to halve the latency.
    float top[2][2] = {{values[0], values[1]}, {values[2], values[3]}};
    for_each([&](float& value, int row, int bit) {
      if (bit >= 2 && bit < kFirstColumns / 4) top[row][bit % 2] = fmaxf(top[row][bit % 2], value);
    });
    return {fmaxf(top[0][0], top[0][1]), fmaxf(top[1][0], top[1][1])};
  }

  // For this thread's values of each row: 0 if all are finite, otherwise NaN.
  SPANATTN_DEVICE RowValues zero_if_finite() {
    float zero[2][2] = {};
    for_each([&](float& value, int row, int bit) { zero[row][bit % 2] = fmaf(value, 0, zero[row][bit % 2]); });
    return {zero[0][0] + zero[0][1], zero[1][0] + zero[1][1]};
  }

  // Stores this thread's share of a row's first `columns`, an even number.
  template <class Pair, class MakePair>
  SPANATTN_DEVICE void store_row(int row, int lane, Pair* pairs, int columns, const MakePair& make_pair) const {
    const int own = lane % 4;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      if (8 * n < columns - 2 * own)
        (pairs + own)[4 * n] = make_pair(values[4 * n + 2 * row], values[4 * n + 2 * row + 1]);
    }
  }

  template <Element kElement, bool kClearsNegatives = false>
  SPANATTN_DEVICE void round_step(int step, uint32_t (&to)[4]) const {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      to[n] = ptx::pack<kElement, kClearsNegatives>(values[8 * step + 2 * n], values[8 * step + 2 * n + 1]);
  }

  template <Element kElement, bool kClearsNegatives = false>
  SPANATTN_DEVICE void round_into(Operand<kColumns>& operand) const {
#pragma unroll
    for (int step = 0; step < Operand<kColumns>::kSteps; ++step)
      round_step<kElement, kClearsNegatives>(step, operand.steps[step]);
  }
};

}  // namespace spanattn::cuda

// The product, blocked for the vector registers.
#pragma once

#include "cpu/simd/product.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// Three quarters of the registers hold sums.
#if SPANATTN_LANES == 16 || defined(__aarch64__)
inline constexpr int kBlockLines = 12;
#else
inline constexpr int kBlockLines = 6;
#endif
inline constexpr int kNarrowBlockLines = 12;  // of one vector

// A product may read this many lines past its left operand's last.
inline constexpr int kSpareLines = 4;

inline constexpr int kDepthStep = 1;

// Vectors need no setting up.
struct ProductUnit {};

// About how many blocks a product has.
SPANATTN_INLINE int blocks_in(int lines, int vectors) {
  return lines / (vectors == 2 ? kBlockLines : kNarrowBlockLines);
}

template <Steps kSteps, int kLines, int kVectors, class Take>
SPANATTN_INLINE void multiply_block(const Operands& operands, int first_line, const Take& take) {
  operands.lookahead->step();
  Floats sums[kLines][kVectors] = {};
  const float* left = operands.left + first_line * kSteps.left_line;
  const float* right = operands.right;
#pragma GCC unroll 4
  for (int step = 0; step < operands.depth; ++step, left += kSteps.left_depth, right += kSteps.right_depth) {
#pragma GCC unroll 12
    for (int line = 0; line < kLines; ++line) {
      const Floats word = broadcast_word(left + line * kSteps.left_line);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) sums[line][v] = multiply_add(word, load(right + v * kLanes), sums[line][v]);
    }
  }
#pragma GCC unroll 12
  for (int line = 0; line < kLines; ++line) {
    if (line > kLines - kSpareLines && first_line + line >= operands.lines) break;
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) take(first_line + line, v, sums[line][v]);
  }
}

// Blocks of kLines, as long as they leave a multiple of kSpareLines or enough for another round; then shorter ones.
template <Steps kSteps, int kLines, int kVectors, class Take>
SPANATTN_INLINE void multiply_lines(const Operands& operands, const Take& take) {
  constexpr int kShort = kSpareLines;
  const int padded = (operands.lines + kShort - 1) / kShort * kShort;
  int long_lines = padded / kLines * kLines;
  if (long_lines % kShort != 0) long_lines -= kLines;
  int line = 0;
  for (; line < long_lines; line += kLines) multiply_block<kSteps, kLines, kVectors>(operands, line, take);
  if constexpr (kLines > 2 * kShort) {
    if (padded - line == 2 * kShort) return multiply_block<kSteps, 2 * kShort, kVectors>(operands, line, take);
  }
  for (; line < padded; line += kShort) multiply_block<kSteps, kShort, kVectors>(operands, line, take);
}

// Calls `take(line, vector, sums)` with the sums over the depth of left(line, depth) * right(depth, lane). Each is
// summed in rising order, so its bits depend neither on its block nor on which operand is the left.
template <Steps kSteps, class Take>
[[gnu::noinline]] void multiply(const Operands operands, const Take take) {
  if (operands.vectors == 2) {
    multiply_lines<kSteps, kBlockLines, 2>(operands, take);
  } else {
    multiply_lines<kSteps, kNarrowBlockLines, 1>(operands, take);
  }
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// The product on AMX's tile registers, each of 16 x 16 words: tmm0 to tmm3 hold 2 x 2 tiles of sums, tmm4 and tmm5 the
// left operand, tmm6 and tmm7 the right.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/product.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

static_assert(kLanes == 16 && kPerWord == 2);

inline constexpr int kBlockLines = 2 * kLanes;

// A product may read this many lines past its left operand's last.
inline constexpr int kSpareLines = kLanes;

// A depth that is no multiple of this costs a copy of its last words.
inline constexpr int kDepthStep = kLanes;

// Configures this thread's tile registers while it lives. oneDNN shares the threads and may count on its own
// configuration, which is therefore put back.
class ProductUnit {
 public:
  ProductUnit() {
    static constexpr tmm::Config kWholeTiles{
        .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    tmm::read_config(callers_);
    tmm::configure(kWholeTiles);
  }
  ProductUnit(const ProductUnit&) = delete;
  ProductUnit& operator=(const ProductUnit&) = delete;
  ~ProductUnit() {
    if (callers_.palette == 0) {
      tmm::release();
    } else {
      tmm::configure(callers_);
    }
  }

 private:
  tmm::Config callers_{};
};

// About how many blocks a product has.
SPANATTN_INLINE int blocks_in(int lines, int /*vectors*/) { return lines / kBlockLines; }

// Adds kDepthStep words of depth to a block's sums. The pitches are in words.
template <int kVectors>
SPANATTN_INLINE void multiply_step(const float* left, int left_pitch, const float* right, int right_pitch,
                                   bool is_tall) {
  const int64_t left_stride = int64_t{4} * left_pitch;
  const int64_t right_stride = int64_t{4} * right_pitch;
  tmm::stream<4>(left, left_stride);
  tmm::load<6>(right, right_stride);
  tmm::multiply_add<0, 4, 6>();
  if constexpr (kVectors == 2) {
    tmm::load<7>(right + kLanes, right_stride);
    tmm::multiply_add<1, 4, 7>();
  }
  if (!is_tall) return;
  tmm::stream<5>(left + kLanes * left_pitch, left_stride);
  tmm::multiply_add<2, 5, 6>();
  if constexpr (kVectors == 2) tmm::multiply_add<3, 5, 7>();
}

// A last step of fewer words. Both operands are copied among zeros, since what follows either may be NaN.
template <Steps kSteps, int kVectors>
[[gnu::noinline]] void multiply_short_step(const float* left, const float* right, int depth, bool is_tall) {
  constexpr Ints kWords{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto kept = bits_as<Words>(kWords < depth);
  alignas(kCacheLine) float lefts[kBlockLines][kDepthStep];
  alignas(kCacheLine) float rights[kDepthStep][kPanel];
  for (int line = 0; line < (is_tall ? kBlockLines : kLanes); ++line) {
    store(lefts[line], bits_as<Floats>(load<Words>(left + line * kSteps.left_line) & kept));
  }
  for (int n = 0; n < kDepthStep; ++n) {
    for (int first = 0; first < kVectors * kLanes; first += kLanes) {
      store(rights[n] + first, n < depth ? load(right + (n * kSteps.right_depth + first)) : Floats{});
    }
  }
  multiply_step<kVectors>(lefts[0], kDepthStep, rights[0], kPanel, is_tall);
}

template <Steps kSteps, int kVectors, class Take>
SPANATTN_INLINE void multiply_lines(const Operands& operands, const Take& take) {
  static_assert(kSteps.left_depth == 1);
  // A block's sums wait here, and the vector units take a few lines of them during each step of the next block.
  alignas(kCacheLine) Floats sums[kBlockLines][2];
  constexpr int kLinesAStep = 8;
  int taken = 0;
  const auto take_lines_before = [&](int end) __attribute__((always_inline)) {
    for (; taken < end; ++taken) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) take(taken, v, sums[static_cast<unsigned>(taken) % kBlockLines][v]);
    }
  };

  for (int first = 0; first < operands.lines; first += kBlockLines) {
    const bool is_tall = operands.lines - first > kLanes;
    tmm::zero<0>();
    tmm::zero<1>();
    tmm::zero<2>();
    tmm::zero<3>();
    const float* left = operands.left + first * kSteps.left_line;
    const float* right = operands.right;
    int depth = operands.depth;
    for (; depth >= kDepthStep; depth -= kDepthStep, left += kDepthStep, right += kDepthStep * kSteps.right_depth) {
      multiply_step<kVectors>(left, kSteps.left_line, right, kSteps.right_depth, is_tall);
      take_lines_before(lesser(taken + kLinesAStep, first));
    }
    if (depth > 0) multiply_short_step<kSteps, kVectors>(left, right, depth, is_tall);
    take_lines_before(first);
    operands.lookahead->step();
    tmm::store<0>(&sums[0][0], sizeof(sums[0]));
    if constexpr (kVectors == 2) tmm::store<1>(&sums[0][1], sizeof(sums[0]));
    if (!is_tall) break;
    tmm::store<2>(&sums[kLanes][0], sizeof(sums[0]));
    if constexpr (kVectors == 2) tmm::store<3>(&sums[kLanes][1], sizeof(sums[0]));
  }
  take_lines_before(operands.lines);
}

// Calls `take(line, vector, sums)` with the sums over the depth of left(line, depth) * right(depth, lane). Their bits
// depend neither on their block nor on which operand is the left. The thread must hold a ProductUnit.
template <Steps kSteps, class Take>
[[gnu::noinline]] void multiply(const Operands given, const Take given_take) {
  // Copies, which stay in registers although the tile instructions may touch any memory.
  const Operands operands = given;
  const Take take = given_take;
  if (operands.vectors == 2) {
    multiply_lines<kSteps, 2>(operands, take);
  } else {
    multiply_lines<kSteps, 1>(operands, take);
  }
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

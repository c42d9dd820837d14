// The Python tests check what these masks mean. Here the sanitizers watch them use memory of just the stated sizes.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "host_tensor.hpp"

namespace spanattn::testing {
namespace {

TEST(TopBlocks, EveryRowKeepsItsShareInAnyLayout) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const Pick pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
    const auto dtype = static_cast<int>(pick(SPANATTN_BFLOAT16, SPANATTN_FLOAT32));
    const Shape k_shape{pick(1, 2), pick(1, 70), pick(1, 2), pick(1, 9)};
    const Shape q_shape{k_shape[0], pick(1, 70), k_shape[2] * pick(1, 3), k_shape[3]};
    const HostTensor q(dtype, q_shape, pick, true);
    const HostTensor k(dtype, k_shape, pick, true);
    spanattn_block_choice choice{sizeof(choice), q.view(), k.view(), pick(1, 9), pick(1, 9), 0.5};
    check(spanattn_prepare_top_blocks(&choice, &choice.workspace_bytes));
    const int64_t columns = ceil_div(k_shape[1], choice.block_keys);
    const int64_t rows = q_shape[0] * q_shape[2] * ceil_div(q_shape[1], choice.block_queries);
    std::vector<uint8_t> keep(rows * columns, UINT8_MAX);
    std::vector<uint8_t> workspace(choice.workspace_bytes);
    choice.keep = keep.data();
    EXPECT_EQ(spanattn_top_blocks(&choice), SPANATTN_BAD_VALUE);
    choice.workspace = workspace.data();
    check(spanattn_top_blocks(&choice));
    for (auto row = keep.begin(); row != keep.end(); row += columns) {
      ASSERT_EQ(std::accumulate(row, row + columns, int64_t{0}), std::max<int64_t>(1, columns / 2));
    }
  }
}

TEST(Radial, EveryBlockSeesItself) {
  for (int64_t tokens = 9; tokens < 9000; tokens += 127) {
    const auto blocks = ceil_div<int64_t>(tokens, SPANATTN_NEIGHBORHOOD_BLOCK);
    for (int64_t frames = 1; frames < 10; ++frames) {
      std::vector<uint8_t> keep(blocks * blocks, UINT8_MAX);
      check(spanattn_radial(tokens, frames, keep.data()));
      ASSERT_EQ(std::ranges::max(keep), 1);
      for (int64_t block = 0; block < blocks; ++block) ASSERT_EQ(keep[block * blocks + block], 1);
    }
  }
}

}  // namespace
}  // namespace spanattn::testing

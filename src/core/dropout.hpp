// Dropout as a function of the seed and of a cell's place in its sequence; README.md gives the rule.
#pragma once

#include "plan/host_device.hpp"

namespace spanattn {

struct Dropout {
  const int64_t* seed = nullptr;  // on the call's device
  uint32_t threshold = 0;         // a cell is dropped if its 16 bits are below this; 0 without dropout
  float factor = 1;               // for the kept probabilities
  int first_head = 0;             // of the call among the whole problem's, which the draws count
};

// The bits of eight cells of a 16 x 16 block: rows r and r + 8, and in each the pairs of keys p and p + 4. Word
// 2 * (second pair) + (second row) has the even key in its low half.
struct DropoutDraw {
  uint32_t words[4];

  // Philox4x32 with 7 rounds.
  SPANATTN_HD static DropoutDraw of(uint64_t seed, int sequence, int head, int query_block, int row, int key_block,
                                    int pair) {
    constexpr uint32_t kFirstFactor = 0xD2511F53U;
    constexpr uint32_t kSecondFactor = 0xCD9E8D57U;
    auto a = static_cast<uint32_t>(4 * key_block + pair);
    auto b = static_cast<uint32_t>(8 * query_block + row);
    auto c = static_cast<uint32_t>(head);
    auto d = static_cast<uint32_t>(sequence);
    SPANATTN_UNROLL
    for (uint32_t round = 0; round < 7; ++round) {
      const uint32_t first = a;
      a = high_product(c, kSecondFactor) ^ b ^ (static_cast<uint32_t>(seed) + round * 0x9E3779B9U);
      b = c * kSecondFactor;
      c = high_product(first, kFirstFactor) ^ d ^ (static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85U);
      d = first * kFirstFactor;
    }
    return {{a, b, c, d}};
  }
};

}  // namespace spanattn

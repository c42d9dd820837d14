#include "plan/numbers.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace spanattn {
namespace {

TEST(E4m3, EveryPairOfBytesWidensExactly) {
  for (uint32_t pair = 0; pair <= 0xFFFF; ++pair) {
    const uint32_t halves = E4m3::as_small_halves((pair & 0xFF) << 8 | (pair >> 8) << 24);
    for (const int n : {0, 1}) {
      const auto expected = static_cast<float>(E4m3{static_cast<uint8_t>(pair >> 8 * n)});
      const float found = 256 * static_cast<float>(Float16{static_cast<uint16_t>(halves >> 16 * n)});
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(found) : found == expected) << pair;
    }
  }
}

}  // namespace
}  // namespace spanattn

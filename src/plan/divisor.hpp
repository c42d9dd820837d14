#pragma once

#include <bit>
#include <cstdint>

#include "plan/host_device.hpp"

namespace spanattn {

// Division by a number that only the host knows ahead, as a multiplication. Exact for dividends under 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        factor_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value))) {}

  [[nodiscard]] SPANATTN_HD int value() const { return value_; }
  [[nodiscard]] SPANATTN_HD int divide(int dividend) const {
    return static_cast<int>(static_cast<uint32_t>(uint64_t{factor_} * (2U * dividend) >> 32) >> shift_);
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t factor_ = 1U << 31;
};

}  // namespace spanattn

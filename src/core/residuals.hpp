// Numbers that are kept as a rounded value and its residual; see spanattn_call.
//
// dS = P (dP - delta) needs delta = sum(P dP), which is taken from dout and out. Where one key has most of a row's
// weight, dP - delta nearly cancels, and the rounding of out or of that weight would be most of what is left.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "plan/numbers.hpp"

namespace spanattn {

// The bit of a float32 that is a 256th of a 16-bit dtype's last place.
[[gnu::always_inline]] SPANATTN_HD constexpr int residual_bit(int dtype) { return dtype == SPANATTN_BFLOAT16 ? 8 : 5; }

SPANATTN_HD uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// What was lost when `exact` was rounded to `coarse`, from -128 to 127.
SPANATTN_HD int residual_of(float exact, float coarse, int dtype) {
  const int bit = residual_bit(dtype);
  const int steps = static_cast<int>(bits_of(exact) - bits_of(coarse) + (1U << (bit - 1))) >> bit;
  // Only float16's subnormal numbers, and its overflow, can lose more.
  return lesser(dtype == SPANATTN_BFLOAT16 ? steps : greater(steps, INT8_MIN), INT8_MAX);
}

SPANATTN_HD float with_residual(float coarse, int residual, int dtype) {
  const uint32_t bits = bits_of(coarse) + (static_cast<uint32_t>(residual) << residual_bit(dtype));
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Beside a huge score, such as an additive mask gives, only the residual counts the keys.
struct Lse {
  float rounded;
  float residual;

  // large * factor + small
  [[gnu::always_inline]] SPANATTN_HD static Lse of_sum(float large, float small, float factor = 1) {
    const float rounded = fmaf(large, factor, small);
    return {rounded, fabsf(rounded) < INFINITY ? fmaf(large, factor, -rounded) + small : 0};
  }
};

}  // namespace spanattn

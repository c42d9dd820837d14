// Making spanattn_call::out_residual.
#pragma once

#include "core/residuals.hpp"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

// Those of four values, in one word.
template <Element kElement>
SPANATTN_DEVICE uint32_t residual_four(float2 first, float2 second) {
  // Each is the high byte of a half. For bfloat16 this is residual_of() in half the instructions.
  const auto halves = [](float2 values) {
    const uint32_t pair = ptx::pack<kElement>(values.x, values.y);
    const float2 coarse{ptx::unpack<kElement>(pair, false), ptx::unpack<kElement>(pair, true)};
    if constexpr (kElement == Element::kBfloat16) {
      const auto lost = [](float exact, float rounded) {
        return static_cast<int>(bits_of(exact) - bits_of(rounded) + 128);
      };
      return ptx::pack_int16(lost(values.x, coarse.x), lost(values.y, coarse.y));
    } else {
      return __byte_perm(residual_of(values.x, coarse.x, SPANATTN_FLOAT16),
                         residual_of(values.y, coarse.y, SPANATTN_FLOAT16), 0x4000);
    }
  };
  return __byte_perm(halves(first), halves(second), 0x7531);
}

SPANATTN_DEVICE uint32_t low_halves(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x5410); }
SPANATTN_DEVICE uint32_t high_halves(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x7632); }

// Those of a row's 32 columns from `first`. Its four lanes trade, so that each holds eight neighbours.
template <Element kElement, int kColumns>
SPANATTN_DEVICE uint2 residual_eight(const Accumulator<kColumns>& out, int row, int first, int lane) {
  const auto pair = [&](int n) {
    const float* values = out.values + first / 2 + 4 * n + 2 * row;
    return float2{values[0], values[1]};
  };
  const uint32_t left = residual_four<kElement>(pair(0), pair(1));
  const uint32_t right = residual_four<kElement>(pair(2), pair(3));
  const bool takes_right = (lane & 2) != 0;
  const uint32_t far = __shfl_xor_sync(kAllLanes, takes_right ? left : right, 2);
  const uint32_t lower = takes_right ? far : left;
  const uint32_t upper = takes_right ? right : far;
  const uint32_t for_even = low_halves(lower, upper);
  const uint32_t for_odd = high_halves(lower, upper);
  const bool is_odd = (lane & 1) != 0;
  const uint32_t near = __shfl_xor_sync(kAllLanes, is_odd ? for_even : for_odd, 1);
  const uint32_t of_even = is_odd ? near : for_even;
  const uint32_t of_odd = is_odd ? for_odd : near;
  return {low_halves(of_even, of_odd), high_halves(of_even, of_odd)};
}

}  // namespace spanattn::cuda

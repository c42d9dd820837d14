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

// The low or the high halves of two words. Choosing costs nothing where a lane makes the same choice many times.
SPANATTN_DEVICE uint32_t halves_of(uint32_t first, uint32_t second, bool high, bool swaps = false) {
  return __byte_perm(first, second, (high ? 0x7632 : 0x5410) ^ (swaps ? 0x4444 : 0));
}

// Those of a row's 32 columns from `first`. Its four lanes trade, so that each holds eight neighbours.
template <Element kElement, int kColumns>
SPANATTN_DEVICE uint2 residual_eight(const Accumulator<kColumns>& out, int row, int first, int lane) {
  const auto pair = [&](int n) {
    const float* values = out.values + first / 2 + 4 * n + 2 * row;
    return float2{values[0], values[1]};
  };
  const uint32_t left = residual_four<kElement>(pair(0), pair(1));
  const uint32_t right = residual_four<kElement>(pair(2), pair(3));
  const bool is_odd = (lane & 1) != 0;
  const bool is_upper = (lane & 2) != 0;
  const uint32_t kept = halves_of(left, right, is_odd);
  const uint32_t near = __shfl_xor_sync(kAllLanes, halves_of(left, right, !is_odd), 1);
  const uint32_t own = halves_of(kept, near, is_upper, /*swaps=*/is_odd);
  const uint32_t far = __shfl_xor_sync(kAllLanes, halves_of(kept, near, !is_upper, /*swaps=*/is_odd), 2);
  return {is_upper ? far : own, is_upper ? own : far};
}

}  // namespace spanattn::cuda

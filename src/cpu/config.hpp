// The CPU kernels' rows of the table.
#pragma once

#include "core/kernel.hpp"
#include "cpu/tiles.hpp"

namespace spanattn::cpu {

constexpr Kernel row(Pass pass) {
  using enum Feature;
  constexpr Features kBoth{kBias,    kSoftcap,      kAlibi,        kSinks,         kDropout,
                           kPattern, kAdditiveMask, kNoQueryHeads, kDeterministic, kPart};
  const bool is_forward = pass == Pass::kForward;
  return {.name = is_forward ? "cpu::forward" : "cpu::backward",
          .backends = {SPANATTN_CPU},
          .pass = pass,
          .dtypes = {SPANATTN_BFLOAT16, SPANATTN_FLOAT16, SPANATTN_FLOAT32},
          .least_head_size = 0,
          .head_size = kMaxHeadSize,
          .value_size = kMaxHeadSize,
          .features = kBoth | (is_forward ? Features{kMerging} : Features{kAddendGradient, kOrderedAddendGradient}),
          .key_sources = is_forward ? Set{KeySource::kContiguous, KeySource::kPaged} : Set{KeySource::kContiguous},
          .is_general = true,
          .tile = kTileShape};
}

}  // namespace spanattn::cpu

// What the 16-bit kernels of sm90 and sm80 claim alike in their rows of the table.
#pragma once

#include "core/kernel.hpp"

namespace spanattn::cuda {

inline constexpr Set<int> kHalfDtypes{SPANATTN_BFLOAT16, SPANATTN_FLOAT16};

constexpr Features forward_features(bool is_general) {
  using enum Feature;
  constexpr Features kLean{kPattern, kNoQueryHeads, kDeterministic, kMerging, kPart};
  return is_general ? kLean | Features{kBias, kSoftcap, kAlibi, kSinks, kDropout, kAdditiveMask} : kLean;
}

constexpr Features backward_features(bool is_general) {
  using enum Feature;
  constexpr Features kLean{kPattern, kDeterministic, kPart, kSinks};  // sinks are in the lse
  return is_general ? kLean | Features{kBias, kSoftcap, kAlibi, kDropout, kAdditiveMask, kAddendGradient} : kLean;
}

constexpr Set<KeySource> key_sources(bool reads_pages) {
  Set<KeySource> sources{KeySource::kContiguous};
  sources.add(KeySource::kPaged, reads_pages);
  return sources;
}

}  // namespace spanattn::cuda

// What the kernels of sm90 and sm80 claim alike in their rows of the table.
#pragma once

#include "core/kernel.hpp"
#include "cuda/kernels/quantised.hpp"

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

constexpr Kernel eight_bit_row(spanattn_backend backend, int head_size, bool has_fp8) {
  using enum Feature;
  return {.backends = {backend},
          .pass = Pass::kForward,
          .precision = SPANATTN_8BIT,
          .has_fp8 = has_fp8,
          .dtypes = kHalfDtypes,
          .head_size_unit = 8,
          .head_size = head_size,
          .value_size = head_size,
          .features = {kPattern, kMerging, kPart},
          .key_sources = {KeySource::kContiguous},
          .tile = {128, kRecordKeys}};
}

}  // namespace spanattn::cuda

// What the kernels of sm90 and sm80 claim alike in their rows of the table.
#pragma once

#include "core/kernel.hpp"
#include "cuda/kernels/quantised.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::cuda {

inline constexpr Set<int> kHalfDtypes{SPANATTN_BFLOAT16, SPANATTN_FLOAT16};

// The one option of a general kernel that lacks the others. Addends are a bias, and additive masks.
enum class SoleOption : uint8_t { kNone, kSoftcap, kAlibi, kAddends, kDropout };

constexpr OptionNames names_of(SoleOption option) {
  switch (option) {
    case SoleOption::kSoftcap: return {"softcap"};
    case SoleOption::kAlibi: return {"alibi_slopes"};
    case SoleOption::kAddends: return {"bias"};
    case SoleOption::kDropout: return {"dropout_p"};
    default: return {};
  }
}

constexpr Features forward_features(bool is_general) {
  using enum Feature;
  constexpr Features kLean{kPattern, kNoQueryHeads, kPart};
  return is_general ? kLean | Features{kAdditiveMask} : kLean;
}

constexpr OptionNames forward_options(bool is_general) {
  return OptionNames{"deterministic", "merges"} | (is_general ? kScoreOptions : OptionNames{});
}

constexpr Features backward_features(bool is_general) {
  using enum Feature;
  constexpr Features kLean{kPattern, kPart};
  return is_general ? kLean | Features{kAdditiveMask, kAddendGradient} : kLean;
}

constexpr OptionNames backward_options(bool is_general) {
  return OptionNames{"deterministic"} | (is_general ? kScoreOptions : OptionNames{"sinks"});  // those are in the lse
}

constexpr Set<KeySource> key_sources(bool reads_pages) {
  Set<KeySource> sources{KeySource::kContiguous};
  sources.add(KeySource::kPaged, reads_pages);
  return sources;
}

inline constexpr int kShortWarps = 2;  // of a block

struct ShortConfig {
  Pass pass;
  int head_size;  // smaller ones are filled with zeros on load
  int value_size = head_size;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr Kernel row() const {
    return {.backends = {SPANATTN_SM90, SPANATTN_SM80},
            .pass = pass,
            .dtypes = kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .key_sources = {KeySource::kContiguous},
            .tile = {kWarpRows, plan::kShortTokens},
            .shared_kib = shared_kib,
            .threads = kShortWarps * kWarpSize};
  }
};

inline constexpr int kLatentHeadSize = 576;
inline constexpr int kLatentValueSize = 512;

constexpr Kernel latent_row(spanattn_backend backend, plan::TileShape tile) {
  using enum Feature;
  return {.backends = {backend},
          .pass = Pass::kForward,
          .dtypes = kHalfDtypes,
          .head_size_unit = 8,
          .head_size = kLatentHeadSize,
          .value_size = kLatentValueSize,
          .features = {kPattern, kPart},
          .options = {"softcap", "sinks", "deterministic", "k_scale", "v_scale", "cache_layout", "max_scores"},
          .key_sources = {KeySource::kContiguous, KeySource::kPaged, KeySource::kListed},
          .key_dtypes = {KeyDtype::kAsQueries, KeyDtype::kE4m3},
          .is_general = true,
          .tile = tile,
          .starts_early = true,
          .has_mixed_rows = true};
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
          .features = {kPattern, kPart},
          .options = {"merges"},
          .key_sources = {KeySource::kContiguous},
          .tile = {128, kRecordKeys}};
}

}  // namespace spanattn::cuda

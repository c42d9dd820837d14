// The decoding kernels' configurations, which serve sm90 too. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"
#include "plan/decoding.hpp"

namespace spanattn::sm80 {

struct DecodeConfig {
  static constexpr int kStages = 3;

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = true;  // has softcap, ALiBi and sinks
  int tile_keys;           // as many as fill 99 KB
  int shared_kib;          // the kernel asserts it

  [[nodiscard]] constexpr plan::TileShape tile() const { return {plan::Decoding::kRows, tile_keys}; }

  [[nodiscard]] constexpr Kernel row() const {
    using enum Feature;
    return {.backends = {SPANATTN_SM90, SPANATTN_SM80},
            .pass = Pass::kDecode,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .features = {kSoftcap, kAlibi, kSinks, kDeterministic, kMerging, kPart},
            .key_sources = {KeySource::kContiguous, KeySource::kPaged},
            .is_general = is_general,
            .tile = tile(),
            .shared_kib = shared_kib,
            .threads = plan::Decoding::kRows / cuda::kWarpRows * cuda::kWarpSize,
            .residents = 2,
            .starts_early = true};
  }
};

inline constexpr DecodeConfig kDecode64{.head_size = 64, .value_size = 64, .tile_keys = 128, .shared_kib = 98};
inline constexpr DecodeConfig kDecode128{.head_size = 128, .value_size = 128, .tile_keys = 64, .shared_kib = 98};
inline constexpr DecodeConfig kDecode192{.head_size = 192, .value_size = 128, .tile_keys = 48, .shared_kib = 92};
inline constexpr DecodeConfig kDecode256{.head_size = 256, .value_size = 256, .tile_keys = 32, .shared_kib = 98};

}  // namespace spanattn::sm80

// The decoding kernels' configurations, which serve sm90 too. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/layout.hpp"
#include "plan/decoding.hpp"

namespace spanattn::sm80 {

struct DecodeConfig {
  enum class Keys : uint8_t {
    kInOrder,  // of the sequences that have few queries
    kListed,
    kE4m3,  // of any call, listed or not
  };

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  Keys keys = Keys::kInOrder;
  int tile_keys;   // as many as fill 99 KB, up to 128
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr plan::TileShape tile() const { return {plan::Decoding::kRows, tile_keys}; }

  [[nodiscard]] constexpr Kernel row() const {
    using enum KeySource;
    Kernel row{.backends = {SPANATTN_SM90, SPANATTN_SM80},
               .pass = keys == Keys::kInOrder ? Pass::kDecode : Pass::kForward,
               .dtypes = cuda::kHalfDtypes,
               .head_size = head_size,
               .value_size = value_size,
               .features = {Feature::kPart},
               .options = {"softcap", "sinks", "deterministic", "merges"},
               .key_sources = keys == Keys::kListed ? Set{kListed} : Set{kContiguous, kPaged},
               .is_general = true,
               .tile = tile(),
               .shared_kib = shared_kib,
               .threads = plan::Decoding::kRows / cuda::kWarpRows * cuda::kWarpSize,
               .residents = 2,
               .starts_early = true,
               .has_mixed_rows = true,
               .can_cut_evenly = keys != Keys::kListed};
    if (keys == Keys::kInOrder) row.options.add("alibi_slopes");
    if (keys == Keys::kE4m3) {
      if (value_size <= 128) row.features.add(Feature::kPattern);  // wider heads have no registers for it
      row.options = row.options | OptionNames{"k_scale", "v_scale"};
      row.key_sources.add(kListed);
      row.key_dtypes = {KeyDtype::kE4m3};
    }
    return row;
  }

  [[nodiscard]] constexpr DecodeConfig with(Keys other) const {
    return {head_size, value_size, other, other == Keys::kE4m3 ? lesser(2 * tile_keys, 128) : tile_keys, shared_kib};
  }
};

inline constexpr DecodeConfig kDecode64{.head_size = 64, .value_size = 64, .tile_keys = 128, .shared_kib = 97};
inline constexpr DecodeConfig kDecode128{.head_size = 128, .value_size = 128, .tile_keys = 64, .shared_kib = 97};
inline constexpr DecodeConfig kDecode192{.head_size = 192, .value_size = 128, .tile_keys = 48, .shared_kib = 91};
inline constexpr DecodeConfig kDecode256{.head_size = 256, .value_size = 256, .tile_keys = 32, .shared_kib = 97};

inline constexpr DecodeConfig kListed64 = kDecode64.with(DecodeConfig::Keys::kListed);
inline constexpr DecodeConfig kListed128 = kDecode128.with(DecodeConfig::Keys::kListed);
inline constexpr DecodeConfig kListed256 = kDecode256.with(DecodeConfig::Keys::kListed);

inline constexpr DecodeConfig kE4m3Head64 = kDecode64.with(DecodeConfig::Keys::kE4m3);
inline constexpr DecodeConfig kE4m3Head128 = kDecode128.with(DecodeConfig::Keys::kE4m3);
inline constexpr DecodeConfig kE4m3Head256 = kDecode256.with(DecodeConfig::Keys::kE4m3);

}  // namespace spanattn::sm80

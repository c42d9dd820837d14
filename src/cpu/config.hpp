// The CPU kernels' rows of the table.
#pragma once

#include "core/kernel.hpp"
#include "cpu/tiles.hpp"

namespace spanattn::cpu {

constexpr Kernel row(const char* name, Pass pass, bool is_listed) {
  using enum Feature;
  const bool is_forward = pass == Pass::kForward;
  Kernel row{.name = name,
             .backends = {SPANATTN_CPU},
             .pass = pass,
             .dtypes = {SPANATTN_BFLOAT16, SPANATTN_FLOAT16, SPANATTN_FLOAT32},
             .least_head_size = 0,
             .head_size = kMaxHeadSize,
             .value_size = kMaxHeadSize,
             .features = {kNoQueryHeads},
             .options = {"softcap", "sinks", "deterministic"},
             .key_sources = {is_listed ? KeySource::kListed : KeySource::kContiguous},
             .is_general = true,
             .tile = is_listed ? plan::TileShape{1, kTileColumns} : kTileShape};
  if (!is_listed) {
    row.features = row.features | Features{kPattern, kAdditiveMask, kPart};
    row.options = row.options | OptionNames{"bias", "alibi_slopes", "dropout_p"};
    row.key_sources.add(KeySource::kPaged, is_forward);
  }
  if (is_forward) {
    row.options = row.options | OptionNames{"merges", "k_scale", "v_scale", "cache_layout", "max_scores"};
    row.key_dtypes.add(KeyDtype::kE4m3);
  } else {
    row.features = row.features | Features{kAddendGradient, kOrderedAddendGradient};
  }
  return row;
}

}  // namespace spanattn::cpu

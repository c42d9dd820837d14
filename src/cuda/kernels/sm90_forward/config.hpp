// The forward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/wgmma_layout.hpp"

namespace spanattn::sm90 {

using cuda::SoleOption;

// What the consumer warpgroups do in strict rotation, to keep them out of step with each other.
enum class Turns : uint8_t { kNone, kProducts, kSoftmax };

struct ForwardConfig {
  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = false;  // has addends, softcap, ALiBi and dropout
  SoleOption sole_option = SoleOption::kNone;
  Purpose purpose = Purpose::kAny;
  bool has_patterns = true;  // short rows notice the jumps over that code
  int tile_keys = 128;
  int groups = 2;  // consumer warpgroups, of 64 queries each
  int blocks = 1;  // of a cluster; they share K and V, and each has its own queries
  int key_stages = 2;
  int value_stages = 2;
  int out_panels;  // of each warp's buffer for TMA stores; with none, rows are stored straight from registers
  bool q_in_registers = false;
  bool chains_jobs = false;      // issues a job's first scores before the previous job's last values
  bool holds_back_wait = false;  // for the product with V, until half the exponentials are done
  Turns turns = Turns::kNone;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr int block_queries() const { return groups * kGroupRows; }
  [[nodiscard]] constexpr int threads() const { return 128 * (groups + 1); }
  [[nodiscard]] constexpr plan::TileShape tile() const { return {blocks * block_queries(), tile_keys}; }

  [[nodiscard]] constexpr Features features() const {
    const bool has_addends = is_general && (sole_option == SoleOption::kNone || sole_option == SoleOption::kAddends);
    Features lacking;
    lacking.add(Feature::kPattern, !has_patterns);
    lacking.add(Feature::kPart, sole_option == SoleOption::kDropout);  // whose tiles may start inside a block of draws
    return cuda::forward_features(has_addends) - lacking;
  }

  [[nodiscard]] constexpr OptionNames options() const {
    return cuda::forward_options(is_general && sole_option == SoleOption::kNone) | OptionNames{"sinks"} |
           cuda::names_of(sole_option);
  }

  [[nodiscard]] constexpr Kernel row() const {
    return {.backends = {SPANATTN_SM90},
            .pass = Pass::kForward,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .features = features(),
            .options = options(),
            .key_sources = cuda::key_sources(/*reads_pages=*/blocks == 1),
            .is_general = is_general,
            .purpose = purpose,
            .tile = tile(),
            .shared_kib = shared_kib,
            .threads = threads(),
            .blocks = blocks,
            .starts_early = true,
            .can_read_jobs = true};
  }
};

// Each choice won on the workload of `spanattn bench` that is named beside it; the README has the reasons.

// d64-causal: with so little work for the tensor cores, a third warpgroup fills the others' gaps.
inline constexpr ForwardConfig kHead64{.head_size = 64,
                                       .value_size = 64,
                                       .has_patterns = false,
                                       .groups = 3,
                                       .key_stages = 4,
                                       .value_stages = 4,
                                       .out_panels = 1,
                                       .turns = Turns::kProducts,
                                       .shared_kib = 178};
// 192 queries would straddle a map's blocks.
inline constexpr ForwardConfig kHead64Sparse{.head_size = 64,
                                             .value_size = 64,
                                             .purpose = Purpose::kSparse,
                                             .key_stages = 4,
                                             .value_stages = 4,
                                             .out_panels = 1,
                                             .q_in_registers = true,
                                             .chains_jobs = true,
                                             .turns = Turns::kSoftmax,
                                             .shared_kib = 163};

// d96-causal. A third warpgroup has the registers for only 96 keys.
inline constexpr ForwardConfig kHead96{.head_size = 96,
                                       .value_size = 96,
                                       .has_patterns = false,
                                       .tile_keys = 96,
                                       .groups = 3,
                                       .key_stages = 3,
                                       .out_panels = 2,
                                       .turns = Turns::kProducts,
                                       .shared_kib = 218};

// mha128-4k-causal, window-1k and wan-cross.
inline constexpr ForwardConfig kHead128{.head_size = 128,
                                        .value_size = 128,
                                        .has_patterns = false,
                                        .key_stages = 3,
                                        .out_panels = 2,
                                        .q_in_registers = true,
                                        .chains_jobs = true,
                                        .holds_back_wait = true,
                                        .turns = Turns::kProducts,
                                        .shared_kib = 227};
// nbhd-480p.
inline constexpr ForwardConfig kHead128Sparse{.head_size = 128,
                                              .value_size = 128,
                                              .purpose = Purpose::kSparse,
                                              .key_stages = 3,
                                              .out_panels = 2,
                                              .q_in_registers = true,
                                              .chains_jobs = true,
                                              .shared_kib = 227};
// wan-480p. Pairs gained nothing at the larger head sizes.
inline constexpr ForwardConfig kHead128Paired{.head_size = 128,
                                              .value_size = 128,
                                              .purpose = Purpose::kEqualRows,
                                              .blocks = 2,
                                              .key_stages = 3,
                                              .out_panels = 2,
                                              .q_in_registers = true,
                                              .chains_jobs = true,
                                              .holds_back_wait = true,
                                              .turns = Turns::kProducts,
                                              .shared_kib = 227};

// Neither has the registers for Q, nor the shared memory for more.
inline constexpr ForwardConfig kHead192{.head_size = 192,
                                        .value_size = 128,
                                        .out_panels = 1,
                                        .holds_back_wait = true,
                                        .turns = Turns::kProducts,
                                        .shared_kib = 225};
inline constexpr ForwardConfig kHead256{
    .head_size = 256, .value_size = 256, .tile_keys = 80, .out_panels = 0, .shared_kib = 227};

// A general kernel has the tiles of the lean one for patterns, since an additive mask's plan may serve either.
inline constexpr ForwardConfig kHead64General{.head_size = 64,
                                              .value_size = 64,
                                              .is_general = true,
                                              .key_stages = 4,
                                              .value_stages = 4,
                                              .out_panels = 1,
                                              .shared_kib = 162};
inline constexpr ForwardConfig kHead128General{
    .head_size = 128, .value_size = 128, .is_general = true, .out_panels = 2, .shared_kib = 193};
inline constexpr ForwardConfig kHead192General{
    .head_size = 192, .value_size = 128, .is_general = true, .out_panels = 1, .shared_kib = 225};
inline constexpr ForwardConfig kHead256General{
    .head_size = 256, .value_size = 256, .is_general = true, .tile_keys = 80, .out_panels = 0, .shared_kib = 227};

// General kernels with a sole option, at the head sizes of the models that use it.
constexpr ForwardConfig with_only(SoleOption option, ForwardConfig config) {
  config.is_general = true;
  config.sole_option = option;
  config.has_patterns = option == SoleOption::kAddends;
  config.q_in_registers = config.head_size == 128 && (option == SoleOption::kSoftcap || option == SoleOption::kAlibi);
  config.holds_back_wait = option == SoleOption::kDropout;
  config.turns = Turns::kProducts;
  return config;
}
inline constexpr ForwardConfig kHead64OnlyAddends = with_only(SoleOption::kAddends, kHead64General);
inline constexpr ForwardConfig kHead64OnlyDropout = with_only(SoleOption::kDropout, kHead64General);
inline constexpr ForwardConfig kHead128OnlySoftcap = with_only(SoleOption::kSoftcap, kHead128General);
inline constexpr ForwardConfig kHead128OnlyAlibi = with_only(SoleOption::kAlibi, kHead128General);
inline constexpr ForwardConfig kHead128OnlyAddends = with_only(SoleOption::kAddends, kHead128General);
inline constexpr ForwardConfig kHead128OnlyDropout = with_only(SoleOption::kDropout, kHead128General);
inline constexpr ForwardConfig kHead256OnlySoftcap = with_only(SoleOption::kSoftcap, kHead256General);
// This one has the registers for three warpgroups.
inline constexpr ForwardConfig kHead64OnlyAlibi = with_only(SoleOption::kAlibi, kHead64);

}  // namespace spanattn::sm90

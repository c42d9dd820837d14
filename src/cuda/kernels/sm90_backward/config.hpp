// The backward kernels' configurations. Each is a row of route/table.cpp.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/wgmma_layout.hpp"

namespace spanattn::sm90 {

using cuda::SoleOption;

struct BackwardConfig {
  static constexpr int kGroups = 2;  // consumer warpgroups

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = false;  // has addends and their gradients, softcap, ALiBi and dropout
  // What is added to a lean kernel: softcap if it splits roles, and otherwise dropout.
  SoleOption sole_option = SoleOption::kNone;
  // Where dK and dV overflow one warpgroup's registers, both take the same 64 keys and half the columns. Each then
  // computes all the scores. Otherwise each has 64 keys of its own.
  bool shares_keys = false;
  // Instead of columns, such warpgroups take roles: one has S and dV, and the other dP and dK. Most options would need
  // both.
  bool splits_roles = false;
  int tile_queries = 64;
  int query_stages = 2;
  int dq_slabs = 2;  // that leave through shared memory; the rest of a warpgroup's share leaves from registers
  DqLayout dq_layout = DqLayout::kSlabs;
  int shared_kib;  // the kernel asserts it

  [[nodiscard]] constexpr int block_keys() const { return (shares_keys ? 1 : kGroups) * kGroupRows; }
  // In the transposed plan a tile's "queries" are the keys that a block owns, and its "keys" the queries that stream
  // past them.
  [[nodiscard]] constexpr plan::TileShape tile() const { return {block_keys(), tile_queries}; }

  // Its additions to dQ do. Blocks in lockstep, or passes beside them, then cost 5 to 10%.
  [[nodiscard]] constexpr bool fills_l2_path() const { return head_size > 192; }

  [[nodiscard]] constexpr BackwardConfig with_only(SoleOption option) const {
    BackwardConfig config = *this;
    config.sole_option = option;
    return config;
  }

  [[nodiscard]] constexpr Kernel row() const {
    const bool is_lean = !is_general && sole_option == SoleOption::kNone;
    return {.backends = {SPANATTN_SM90},
            .pass = Pass::kBackward,
            .dtypes = cuda::kHalfDtypes,
            .head_size = head_size,
            .value_size = value_size,
            .features = cuda::backward_features(is_general),
            .options = cuda::backward_options(is_general) | cuda::names_of(sole_option),
            .key_sources = {KeySource::kContiguous},
            .is_general = !is_lean,
            .tile = tile(),
            .shared_kib = shared_kib,
            .threads = 128 * (kGroups + 1),
            .starts_early = true,
            .can_read_jobs = true,
            .dq_layout = dq_layout,
            .dq_marks = kGroups,
            .can_cut = is_lean && 64 < head_size && head_size <= 128,         // the others have no registers for it
            .can_sweep = !is_general && sole_option != SoleOption::kDropout,  // which needs each step's own head
            .least_sweeping_queries = fills_l2_path() ? 2048 : 0,
            .can_write_dq = true,
            .has_side_passes = !fills_l2_path()};
  }
};

// Registers and shared memory leave each little choice; the README has the sums.
inline constexpr BackwardConfig kBackward64{.head_size = 64, .value_size = 64, .tile_queries = 128, .shared_kib = 196};
inline constexpr BackwardConfig kBackward96{.head_size = 96, .value_size = 96, .query_stages = 3, .shared_kib = 227};
inline constexpr BackwardConfig kBackward128{.head_size = 128, .value_size = 128, .query_stages = 3, .shared_kib = 227};
inline constexpr BackwardConfig kBackward192{.head_size = 192, .value_size = 128, .shared_kib = 227};
inline constexpr BackwardConfig kBackward256{.head_size = 256,
                                             .value_size = 256,
                                             .shares_keys = true,
                                             .splits_roles = true,
                                             .dq_slabs = 1,
                                             .dq_layout = DqLayout::kSixteens,
                                             .shared_kib = 227};

inline constexpr BackwardConfig kBackward64General{
    .head_size = 64, .value_size = 64, .is_general = true, .query_stages = 3, .dq_slabs = 1, .shared_kib = 131};
inline constexpr BackwardConfig kBackward128General{
    .head_size = 128, .value_size = 128, .is_general = true, .query_stages = 3, .shared_kib = 227};
inline constexpr BackwardConfig kBackward192General{
    .head_size = 192, .value_size = 128, .is_general = true, .shares_keys = true, .dq_slabs = 3, .shared_kib = 187};
inline constexpr BackwardConfig kBackward256General{.head_size = 256,
                                                    .value_size = 256,
                                                    .is_general = true,
                                                    .shares_keys = true,
                                                    .dq_slabs = 1,
                                                    .dq_layout = DqLayout::kSixteens,
                                                    .shared_kib = 227};

inline constexpr BackwardConfig kBackward64OnlyDropout = kBackward64.with_only(SoleOption::kDropout);
inline constexpr BackwardConfig kBackward128OnlyDropout = kBackward128.with_only(SoleOption::kDropout);
inline constexpr BackwardConfig kBackward256OnlySoftcap = kBackward256.with_only(SoleOption::kSoftcap);

}  // namespace spanattn::sm90

// The backward kernels' configurations. cmake/Kernels.cmake compiles each for each dtype.
#pragma once

#include "cuda/sm90/layout.hpp"
#include "plan/region.hpp"

namespace spanattn::sm90 {

struct BackwardConfig {
  static constexpr int kGroups = 2;  // consumer warpgroups

  int head_size;  // smaller ones are filled with zeros on load
  int value_size;
  bool is_general = false;  // has addends and their gradients, softcap, ALiBi and dropout
  // Where dK and dV overflow one warpgroup's registers, both take the same 64 keys and half the columns. Each then
  // computes all the scores. Otherwise each has 64 keys of its own.
  bool shares_keys = false;
  // Instead of columns, such warpgroups take roles: one has S and dV, and the other dP and dK. Options would need both.
  bool splits_roles = false;
  int tile_queries = 64;
  int query_stages = 2;
  int dq_slabs = 2;  // that leave through shared memory; the rest of a warpgroup's share leaves from registers
  cuda::DqLayout dq_layout = cuda::DqLayout::kSlabs;

  [[nodiscard]] constexpr int block_keys() const { return (shares_keys ? 1 : kGroups) * kGroupRows; }
  // In the transposed plan a tile's "queries" are the keys that a block owns, and its "keys" the queries that stream
  // past them.
  [[nodiscard]] constexpr plan::TileShape tile() const { return {block_keys(), tile_queries}; }
};

// Registers and shared memory leave each little choice; docs/architecture.md has the sums.
inline constexpr BackwardConfig kBackward64{.head_size = 64, .value_size = 64, .tile_queries = 128};
inline constexpr BackwardConfig kBackward128{.head_size = 128, .value_size = 128, .query_stages = 3};
inline constexpr BackwardConfig kBackward192{.head_size = 192, .value_size = 128};
inline constexpr BackwardConfig kBackward256{.head_size = 256,
                                             .value_size = 256,
                                             .shares_keys = true,
                                             .splits_roles = true,
                                             .dq_slabs = 1,
                                             .dq_layout = cuda::DqLayout::kSixteens};

inline constexpr BackwardConfig kBackward64General{
    .head_size = 64, .value_size = 64, .is_general = true, .query_stages = 3, .dq_slabs = 1};
inline constexpr BackwardConfig kBackward128General{
    .head_size = 128, .value_size = 128, .is_general = true, .query_stages = 3};
inline constexpr BackwardConfig kBackward192General{
    .head_size = 192, .value_size = 128, .is_general = true, .shares_keys = true, .dq_slabs = 3};
inline constexpr BackwardConfig kBackward256General{.head_size = 256,
                                                    .value_size = 256,
                                                    .is_general = true,
                                                    .shares_keys = true,
                                                    .dq_slabs = 1,
                                                    .dq_layout = cuda::DqLayout::kSixteens};

}  // namespace spanattn::sm90

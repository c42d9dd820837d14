#include "route/purpose.hpp"

#include <algorithm>
#include <numeric>

#include "cuda/kernels/quantised.hpp"
#include "cuda/kernels/sm90_forward/config.hpp"
#include "route/work_sharing.hpp"

namespace spanattn::route {
namespace {

// A pair of blocks loads each K and V tile once, but visits the key tiles that either needs, and idles one block where
// a sequence has an odd number of query tiles. Pairing depends on the batch, but changes no bit.
Purpose sm90_forward_purpose(const Problem& problem, spanattn_precision precision) {
  constexpr int kLongSequence = 2048;
  const plan::Geometry& geometry = problem.geometry;
  const int sequences = geometry.batch.is_packed ? geometry.batch.packed_sequences : 1;
  const auto is_pair_aligned = [&](const plan::Leaf& leaf) {
    return leaf.kind == plan::Leaf::Kind::kBlocks && !geometry.batch.is_packed &&
           std::gcd(leaf.blocks.block.queries, leaf.blocks.first_query) % sm90::kHead128Paired.tile().queries == 0;
  };
  const bool rows_are_equal =
      geometry.band == plan::Band{} &&
      std::all_of(geometry.pattern.leaves, geometry.pattern.leaves + geometry.pattern.leaf_count(), is_pair_aligned);
  const bool is_long = std::min(problem.q.tokens, problem.k.tokens) / kLongSequence >= sequences;
  const bool suits_head_96 = geometry.pattern.empty() && precision == SPANATTN_FULL;
  const bool is_narrow =
      std::max(problem.q.size, problem.v.size) <= (suits_head_96 ? sm90::kHead96 : sm90::kHead64).head_size;
  if (rows_are_equal && is_long && !problem.pages && !is_narrow) return Purpose::kEqualRows;
  // The fastest kernels for narrow heads cannot pack them.
  const bool packs_narrow_heads = is_narrow && pack_heads(problem, /*least_saving=*/0.2).count > 1;
  return geometry.pattern.empty() && !packs_narrow_heads ? Purpose::kAny : Purpose::kSparse;
}

Purpose sm80_purpose(const Problem& problem, const DeviceInfo& info) {
  // An additive mask's plan must serve the general kernel too.
  const bool is_large =
      !info.wants_small_tiles && info.block_shared_bytes >= kLargeMemoryKib * 1024 && problem.options.addend_count == 0;
  return is_large ? Purpose::kLargeMemory : Purpose::kAny;
}

}  // namespace

Purpose purpose_of(const Problem& problem, const DeviceInfo& info, spanattn_backend backend,
                   spanattn_precision precision) {
  if (backend == SPANATTN_SM90 && !problem.is_backward) return sm90_forward_purpose(problem, precision);
  return backend == SPANATTN_SM80 ? sm80_purpose(problem, info) : Purpose::kAny;
}

bool triton_beats_sm80(const Problem& problem, const DeviceInfo& info) {
  constexpr int kMostDecodedQueries = 32;
  // Both passes must agree, and a backward one's geometry is transposed.
  const int queries = problem.q.tokens;
  const bool has_tcgen05 = info.capability / 10 == 10 || info.capability / 10 == 11;
  return has_tcgen05 && !problem.pages &&
         queries > int64_t{kMostDecodedQueries} * problem.geometry.batch.sequences_a_row();
}

bool gains_from_eight_bits(const Problem& problem) {
  constexpr int kLeastKeysForAQuery = 2048;
  constexpr int kLeastQueriesForAKey = 4096;  // of all the heads that share it
  constexpr int64_t kMostRecords = 1 << 30;   // the quantiser has a block for each
  const plan::Batch& batch = problem.geometry.batch;
  const int64_t records = int64_t{batch.rows} * (batch.keys / cuda::kRecordKeys + batch.sequences_a_row());
  if (problem.call.precision != SPANATTN_8BIT || problem.k.vectors() == 0 || records > kMostRecords / problem.k.heads)
    return false;
  if (problem.call.backend != SPANATTN_AUTO || problem.call.quantised != nullptr) return true;
  const plan::Region band = problem.geometry.band.within(batch.uniform_sequence(0));
  const auto seen = [&](int tokens) {
    return std::min<int64_t>(tokens / batch.sequences_a_row(), int64_t{band.upper} - band.lower + 1);
  };
  return seen(batch.keys) >= kLeastKeysForAQuery &&
         seen(batch.queries) * (problem.q.heads / problem.k.heads) >= kLeastQueriesForAKey;
}

}  // namespace spanattn::route

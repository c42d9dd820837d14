#include "route/decode_sharing.hpp"

#include <algorithm>
#include <bit>

#include "route/work_sharing.hpp"

namespace spanattn::route {
namespace {

using plan::Decoding;

// An upper bound.
int64_t count_steps(const plan::Batch& batch, int step_bits) {
  return int64_t{batch.rows} * (batch.keys >> step_bits) + Decoding::count_sequences(batch);
}

// Memory is saturated with a fifth of the blocks idle, and equal sequences are better not cut at odd places.
int count_shares(const plan::Batch& batch, int most) {
  const int sequences = batch.rows * batch.sequences_a_row();
  for (int shares = most; 5 * shares >= 4 * most; --shares) {
    if (shares % sequences == 0 || sequences % shares == 0) return shares;
  }
  return most;
}

bool has_countable_work(const Problem& problem) {
  constexpr int64_t kMostCount = 1 << 26;  // costs, pieces and blocks are ints
  return problem.q.vectors() > 0 &&
         int64_t{Decoding::count_sequences(problem.geometry.batch)} * problem.q.heads < kMostCount;
}

// With deterministic=True, which kernel serves a sequence and how may depend on nothing but its own lengths.
Decoding pack_rows(const Problem& problem, const Kernel& kernel) {
  const int group = heads_per_key_head(problem);
  const int rows = kernel.tile.queries;
  const auto packs_for = [&](int queries) { return ceil_div(group, rows / queries); };
  // Each pack reads K and V again, as does each tile of the forward kernel.
  const auto forward_tiles = [&] {
    const plan::PackedHeads forward = pack_heads(problem);
    return group / forward.count * ceil_div(problem.q.tokens, forward.queries(plan::PackedHeads::kRows));
  };
  const bool spreads = !problem.listing && !problem.is_deterministic() && !problem.geometry.batch.is_packed &&
                       problem.q.tokens <= Decoding::kMostQueries &&
                       (kernel.pass != Pass::kDecode || packs_for(problem.q.tokens) <= forward_tiles());
  const int packs = packs_for(spreads ? problem.q.tokens : 1);
  const int packed_heads = ceil_div(group, packs);
  return {.band = problem.geometry.band,
          .heads = problem.q.heads,
          .heads_per_key_head = group,
          .packed_heads = packed_heads,
          .most_queries = std::min({rows / packed_heads, Decoding::kMostQueries, problem.q.tokens})};
}

int count_resident_blocks(const Problem& problem, const Kernel& kernel, const DeviceInfo& info) {
  return usable_processors(problem, info) * count_residents(kernel, info);
}

// Only the device knows whether a batch of varying lengths holds a short sequence.
bool may_mix(const Problem& problem) {
  const plan::Batch& batch = problem.geometry.batch;
  const int queries = batch.whole_queries.size() / batch.sequences_a_row();
  const int keys = batch.whole_keys.size() / batch.sequences_a_row();
  const bool is_like_a_cache = keys / 4 >= queries && (queries <= 8 || keys >= 1024);
  return batch.q_bounds && (problem.is_deterministic() || problem.pages || is_like_a_cache);
}

// Short caches and equal ones need no shares.
bool cut_evenly(const Problem& problem, int blocks, DecodeSharing& sharing) {
  constexpr int kShortRowKeys = 1024;
  constexpr int kSmallBatchKeys = 1 << 16;  // over all packs; these take about as long to read as a launch
  const plan::Batch& batch = problem.geometry.batch;
  const plan::Decoding& decoding = sharing.decoding;
  const int whole_jobs = batch.rows * decoding.packs();
  const int steps = std::max(ceil_div(batch.keys, 1 << decoding.step_bits), 1);
  const int pieces = ceil_div(steps, ceil_div(steps, std::max(blocks / whole_jobs, 1)));
  const bool fills_one_wave = whole_jobs <= blocks && 5 * whole_jobs * pieces >= 4 * blocks;
  if (batch.keys > kShortRowKeys && int64_t{whole_jobs} * batch.keys > kSmallBatchKeys &&
      !(fills_one_wave && (batch.is_uniform() || batch.rows == 1)))
    return false;
  sharing.even_cut = {.pieces = pieces, .jobs = whole_jobs * pieces};
  sharing.blocks = sharing.even_cut.jobs;
  if (pieces > 1) {
    sharing.piece_count = int64_t{batch.rows} * pieces;
    sharing.split_count = batch.rows;
  }
  return true;
}

}  // namespace

std::optional<DecodeSharing> share_decoding(const Problem& problem, const Kernel& kernel, const DeviceInfo& info) {
  if (!has_countable_work(problem)) return std::nullopt;
  DecodeSharing sharing{.decoding = pack_rows(problem, kernel)};
  if (!sharing.serves_all(problem) && !may_mix(problem)) return std::nullopt;
  Decoding& decoding = sharing.decoding;

  // Up to here, cutting saves less than the merge's launch costs.
  constexpr int kShortKeys = 256;
  const plan::Batch& batch = problem.geometry.batch;
  const bool keys_are_queries =
      batch.q_bounds && batch.q_bounds == batch.k_bounds && batch.whole_keys.size() == batch.whole_queries.size();
  const int most_keys = keys_are_queries ? decoding.most_queries : batch.keys;
  decoding.has_fixed_cuts = problem.is_deterministic() || most_keys <= kShortKeys;
  decoding.step_bits =
      decoding.has_fixed_cuts ? Decoding::kFixedStepBits : static_cast<int>(std::bit_width(kernel.tile.keys - 1U));

  const int blocks = count_resident_blocks(problem, kernel, info);
  const bool is_plain_batch = !batch.q_bounds && !batch.is_packed && !decoding.has_fixed_cuts;
  if (kernel.can_cut_evenly && is_plain_batch && cut_evenly(problem, blocks, sharing)) return sharing;
  const int64_t steps = count_steps(batch, decoding.step_bits);
  decoding.shares = clamp_to(steps, 1, count_shares(batch, std::max(blocks / decoding.packs(), 1)));
  sharing.blocks = decoding.shares * decoding.packs();
  // The merge has blocks for each record. Where queries have lengths, some sequences would write none.
  decoding.records_by_sequence = decoding.has_fixed_cuts || (!batch.q_bounds && batch.rows <= decoding.shares);
  if (most_keys > 1 << decoding.step_bits) {
    sharing.piece_count = decoding.has_fixed_cuts ? steps : 2 * decoding.shares;
    sharing.split_count = decoding.records_by_sequence ? Decoding::count_sequences(batch) : decoding.shares;
  }
  return sharing;
}

DecodeSharing share_lists(const Problem& problem, const Kernel& kernel, const DeviceInfo& info) {
  constexpr int kLeastPieceTiles = 2;
  DecodeSharing sharing{.decoding = pack_rows(problem, kernel)};
  const plan::Batch& batch = problem.geometry.batch;
  const int lists = batch.rows * batch.queries;
  const int whole_jobs = lists * sharing.decoding.packs();
  const int blocks = count_resident_blocks(problem, kernel, info);
  const int tiles = ceil_div(problem.listing.length, kernel.tile.keys);
  const bool can_cut = !problem.is_backward && !problem.is_deterministic();
  const int most_pieces = clamp_to(blocks / std::max(whole_jobs, 1), 1, can_cut ? tiles / kLeastPieceTiles : 1);
  const int piece_tiles = std::max(ceil_div(tiles, most_pieces), 1);
  const int pieces = std::max(ceil_div(tiles, piece_tiles), 1);
  sharing.even_cut = {pieces, piece_tiles * kernel.tile.keys, whole_jobs * pieces};
  sharing.blocks = problem.is_backward ? whole_jobs : clamp_to(sharing.even_cut.jobs, 1, blocks);
  sharing.decoding.most_queries = 1;
  if (pieces > 1) {
    sharing.piece_count = int64_t{lists} * pieces;
    sharing.split_count = lists;
  }
  return sharing;
}

}  // namespace spanattn::route

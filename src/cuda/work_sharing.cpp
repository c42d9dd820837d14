#include "cuda/work_sharing.hpp"

#include <algorithm>

#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

// Whether all rows of a sequence visit the same tiles.
bool tiles_are_equal(const plan::Geometry& geometry) {
  return geometry.band == plan::Band{} && geometry.pattern.empty();
}

bool has_equal_jobs(const plan::Geometry& geometry) { return tiles_are_equal(geometry) && geometry.batch.is_uniform(); }

int heads_per_key_head(const Problem& problem) { return std::max(problem.q.heads / std::max(problem.k.heads, 1), 1); }

}  // namespace

int usable_processors(const Problem& problem) {
  return std::max(device_attribute(cudaDevAttrMultiProcessorCount, problem.device.index) - problem.spare_processors, 0);
}

plan::PackedHeads pack_heads(const Problem& problem) {
  constexpr int kLongSequence = 2048;  // whose last tile hardly counts
  const plan::Geometry& geometry = problem.geometry;
  const int queries = geometry.batch.queries / geometry.batch.sequences_a_row();
  // Packing changes the order of a row's sums, and follows from the whole batch.
  if (problem.is_backward || problem.is_deterministic || heads_per_key_head(problem) == 1 || queries >= kLongSequence)
    return {};
  if (plan::Plan(geometry, {plan::PackedHeads::kRows, 1}, nullptr).pattern_heads > 1) return {};
  // At head size 64, sm90 has a faster kernel that does not pack.
  const double least_saving = problem.q.size > 64 ? 0.02 : 0.2;
  return plan::PackedHeads::choose(heads_per_key_head(problem), queries, geometry.batch.q_bounds.data != nullptr,
                                   least_saving);
}

WorkSharing::WorkSharing(const Problem& problem, const KernelImage& kernel)
    : problem_(problem),
      kernel_(kernel),
      packed_(kernel.tile.queries == plan::PackedHeads::kRows ? pack_heads(problem) : plan::PackedHeads{}),
      tile_{packed_.queries(kernel.tile.queries), kernel.tile.keys},
      heads_per_ticket_(problem.is_backward ? heads_per_key_head(problem) : packed_.count),
      plan_rows_(plan::Plan(problem.geometry, tile_, nullptr).max_rows),
      clusters_(std::max(usable_processors(problem) * kernel.residents / kernel.blocks, 1)),
      last_wave_(cut_last_wave()) {
  clusters_ = static_cast<int>(std::min<int64_t>(most_tickets() * last_wave_.most_pieces, clusters_));
}

int WorkSharing::slot_rows() const { return std::min(tile_.queries, problem_.geometry.batch.queries) * packed_.count; }

// Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
bool WorkSharing::counts_tickets() const {
  return keeps_order() || (most_tickets() > clusters_ && !has_equal_jobs(problem_.geometry));
}

plan::LastWave WorkSharing::cut_last_wave() const {
  // Shorter rows save less than the merge's launch costs, and after more waves the last hardly counts.
  constexpr int kLeastKeys = 2048;
  constexpr int kMostWaves = 64;
  constexpr int kMostPieces = 32;
  const plan::Geometry& geometry = problem_.geometry;
  const plan::Batch& batch = geometry.batch;
  // Backward, a ticket's heads must be cut alike.
  const bool can_cut = !problem_.is_backward || (kernel_.can_cut && has_equal_jobs(geometry));
  if (!can_cut || problem_.is_deterministic) return {};
  const int mean_keys = batch.keys / batch.sequences_a_row();
  const plan::Region band = geometry.band.within(batch.uniform_sequence(0));
  const int64_t band_keys = int64_t{band.upper} - band.lower;
  if (std::min<int64_t>(mean_keys, band_keys) < kLeastKeys || most_tickets() > int64_t{kMostWaves} * clusters_)
    return {};
  // Elsewhere the last tickets are short already.
  const bool ends_with_long_rows =
      geometry.band == plan::Band{} || batch.keys / 2 >= batch.queries || 2 * most_tickets() <= clusters_;
  if (!ends_with_long_rows) return {};

  const int most_pieces = batch.keys / (tile_.keys * plan::LastWave::kLeastPieceTiles);
  plan::LastWave wave{.clusters = clusters_, .slots = clusters_, .most_pieces = std::min(most_pieces, kMostPieces)};
  if (!batch.q_bounds) {
    const plan::LastWave::Cut cut = wave.cut(batch.rows * ceil_div(batch.queries, tile_.queries) * ticket_heads());
    wave.slots = cut.pieces > 1 ? cut.tickets - cut.whole_tickets : 0;
  } else if (!problem_.pages) {
    // Only the device knows whether they are needed, so they take under 2% of the inputs' bytes.
    const int64_t inputs =
        problem_.q.vectors() * problem_.q.size + problem_.k.vectors() * (problem_.k.size + problem_.v.size);
    wave.slots = clamp_to(inputs / 104 / std::max(slot_rows() * (problem_.v.size + 2), 1), 0, clusters_);
  }
  return wave.slots < 2 ? plan::LastWave{} : wave;
}

// See plan::WorkOrder::sweeping_tickets.
bool WorkSharing::sweeps() const {
  const plan::Geometry& geometry = problem_.geometry;
  const plan::Band& band = geometry.band;
  const bool is_causal =
      band != plan::Band{} && std::min(band.top_left.upper, band.bottom_right.upper) == plan::kMaxTokens;
  // The kernel reaches another head's dQ by adding to a query.
  const bool heads_are_near = int64_t{heads_per_ticket_} * problem_.q.tokens < INT32_MAX / 16;
  // Shorter sequences stay in the cache anyway.
  const bool is_long = geometry.batch.keys / geometry.batch.sequences_a_row() >= 2048;
  return kernel_.can_sweep && is_long && heads_per_ticket_ > 1 && !keeps_order() && is_causal &&
         geometry.pattern.empty() && heads_are_near;
}

plan::WorkOrder WorkSharing::order() const {
  // Sharing the cache among heads only serves to put long tiles first, so equal tiles go one key head at a time.
  constexpr int kCacheBytes = 16 << 20;
  const plan::Geometry& geometry = problem_.geometry;
  const int heads = ticket_heads();
  // What a pass streams for each token: K and V forward; Q, dO and a float32 dQ backward, for each of a ticket's heads.
  const int sizes = problem_.k.size + problem_.v.size;
  const int64_t streamed_bytes =
      problem_.is_backward ? int64_t{heads_per_ticket_} * (2 * sizes + 4 * problem_.q.size) : 2 * sizes;
  // Rounded up to whole heads, a sweeping group should still fit two waves.
  const int least_last_tickets = tiles_are_equal(geometry) ? 0 : sweeps() ? 15 * clusters_ / 8 : 2 * clusters_;
  return {.band = geometry.band,
          .heads = heads,
          .heads_per_key_head = heads / problem_.k.heads,
          .heads_per_ticket = heads_per_ticket_,
          .cached_keys = tiles_are_equal(geometry) ? 0 : static_cast<int>(kCacheBytes / streamed_bytes),
          .least_last_tickets = least_last_tickets,
          .keeps_order = keeps_order(),
          .sweeping_tickets = sweeps() ? clusters_ : 0};
}

}  // namespace spanattn::cuda

#include "route/work_sharing.hpp"

#include <algorithm>

#include "cuda/pipeline/listed_job.hpp"
#include "route/relay_legs.hpp"

namespace spanattn::route {
namespace {

constexpr int kLongRowKeys = 2048;

bool keeps_order(const Problem& problem) { return problem.is_backward && problem.is_deterministic(); }

int heads_per_ticket(const Problem& problem, const WorkSharing& sharing) {
  return problem.is_backward ? heads_per_key_head(problem) / sharing.relay_legs : sharing.packed.count;
}

int ticket_heads(const Problem& problem, const WorkSharing& sharing) {
  return problem.q.heads / heads_per_ticket(problem, sharing);
}

int64_t count_input_values(const Problem& problem) {
  return problem.q.vectors() * problem.q.size + problem.k.vectors() * (problem.k.size + problem.v.size);
}

plan::LastWave cut_last_wave(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  // Short rows save less than the merge's launch costs, and after more waves the last hardly counts.
  constexpr int kMostWaves = 64;
  constexpr int kMostPieces = 32;
  const plan::Geometry& geometry = problem.geometry;
  const plan::Batch& batch = geometry.batch;
  const int clusters = sharing.clusters;
  // Backward, a ticket's heads must be cut alike.
  const bool can_cut = !problem.is_backward || (kernel.can_cut && geometry.has_equal_jobs() && sharing.relay_legs == 1);
  if (!can_cut || problem.is_deterministic()) return {};
  if (count_seen_keys(geometry) < kLongRowKeys || sharing.most_tickets > int64_t{kMostWaves} * clusters) return {};
  // Elsewhere the last tickets are short already.
  const bool ends_with_long_rows =
      geometry.band == plan::Band{} || batch.keys / 2 >= batch.queries || 2 * sharing.most_tickets <= clusters;
  if (!ends_with_long_rows) return {};

  const int most_pieces = batch.keys / (sharing.tile.keys * plan::LastWave::kLeastPieceTiles);
  plan::LastWave wave{.clusters = clusters, .results = clusters, .most_pieces = std::min(most_pieces, kMostPieces)};
  if (!batch.q_bounds) {
    const plan::LastWave::Cut cut =
        wave.cut(batch.rows * ceil_div(batch.queries, sharing.tile.queries) * ticket_heads(problem, sharing));
    wave.results = cut.pieces > 1 ? cut.tickets - cut.whole_tickets : 0;
  } else if (!problem.pages) {
    // Only the device knows whether they are needed, so they take under 2% of the inputs' bytes.
    const int64_t inputs = count_input_values(problem);
    wave.results = clamp_to(inputs / 104 / std::max(sharing.piece_rows * (problem.v.size + 2), 1), 0, clusters);
  }
  return wave.results < 2 ? plan::LastWave{} : wave;
}

// Such a kernel's tile can hold any number of heads that divides a key head's.
int count_mixed_heads(const Problem& problem, int rows) {
  const plan::Batch& batch = problem.geometry.batch;
  if (problem.is_deterministic() || plan::Plan(problem.geometry, {rows, 1}, nullptr).pattern_heads > 1) return 1;
  const auto cost = [&](int heads) {
    return plan::count_query_tiles(batch.queries / batch.sequences_a_row(), static_cast<bool>(batch.q_bounds),
                                   rows / heads) /
           heads;
  };
  int best = 1;
  for (int heads = 2; heads <= rows; ++heads) {
    if (heads_per_key_head(problem) % heads == 0 && cost(heads) < 0.98 * cost(best)) best = heads;
  }
  return best;
}

// See plan::WorkOrder::sweeping_tickets.
bool can_sweep(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  const int heads = heads_per_ticket(problem, sharing);
  const plan::Geometry& geometry = problem.geometry;
  const plan::Band& band = geometry.band;
  const bool is_causal =
      band != plan::Band{} && std::min(band.top_left.upper, band.bottom_right.upper) == plan::kMaxTokens;
  // The kernel reaches another head's dQ by adding to a query.
  const bool heads_are_near = int64_t{heads} * problem.q.tokens < INT32_MAX / 16;
  const bool is_long = geometry.batch.keys / geometry.batch.sequences_a_row() >= kernel.least_sweeping_queries;
  // An owner writes dQ for one head at a time.
  return kernel.can_sweep && is_long && heads > 1 && !sharing.owners_write_dq && !keeps_order(problem) && is_causal &&
         geometry.pattern.empty() && heads_are_near;
}

// Side passes and many waves put the blocks too far out of step for that to help.
bool sequences_are_waves(const Problem& problem, const WorkSharing& sharing) {
  const plan::Batch& batch = problem.geometry.batch;
  if (!batch.is_uniform() || batch.rows < 2 || batch.rows > 4) return false;
  const int64_t tickets = sharing.most_tickets / batch.rows;
  return tickets <= sharing.clusters && sharing.nearly_fills_wave(tickets);
}

// Working a job out takes a loader longer than its tiles last, which counts once a block has several jobs.
bool lists_backward_jobs(const Problem& problem, const WorkSharing& sharing) {
  constexpr int kLeastWaves = 4;
  constexpr int kLeastMeanKeys = 32;  // in a tile, so that the list takes under four bytes for each key and query head
  const plan::Batch& batch = problem.geometry.batch;
  return sharing.most_tickets > int64_t{kLeastWaves} * sharing.clusters &&
         sharing.plan_rows * kLeastMeanKeys <= int64_t{batch.rows} * batch.queries;
}

// Short jobs have no room in the instruction cache for the code that works one out. Equal ones need little of it.
bool lists_forward_jobs(const Problem& problem, const WorkSharing& sharing) {
  constexpr int kLeastWaves = 16;
  constexpr int kLeastValuesAJob = 50 * sizeof(cuda::ListedJob);  // so that the list takes 1% of the inputs' bytes
  return !problem.geometry.has_equal_jobs() && count_seen_keys(problem.geometry) < kLongRowKeys &&
         sharing.most_tickets > int64_t{kLeastWaves} * sharing.clusters &&
         sharing.most_tickets <= count_input_values(problem) / kLeastValuesAJob;
}

int64_t count_listed_jobs(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  if (!kernel.can_read_jobs) return 0;
  const int64_t tickets = sharing.most_tickets + sharing.last_wave.results;
  if (problem.is_backward) return lists_backward_jobs(problem, sharing) ? tickets * sharing.order.jobs_per_ticket() : 0;
  return lists_forward_jobs(problem, sharing) ? tickets : 0;
}

// The plan is transposed, so its queries are the keys.
bool owners_write_dq(const Problem& problem, const Kernel& kernel) {
  const plan::Batch& batch = problem.geometry.batch;
  const int tiles = batch.is_uniform() ? 1 : 2;  // in the mean, beyond which few sequences have only one
  return kernel.can_write_dq && problem.dq.dtype != SPANATTN_FLOAT32 && !problem.is_deterministic() &&
         batch.queries / batch.sequences_a_row() <= tiles * kernel.tile.queries;
}

bool gains_from_side_passes(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  constexpr int64_t kLeastSums = 1 << 24;  // smaller calls wait for the host
  // The main kernel waits for the first wave's units, and the last pass for the last wave's. Equal jobs also give up
  // cutting that wave, and the passes take only as long as one such job for every 50 units.
  constexpr int kLeastUnits = 8;
  constexpr int kLeastEqualUnits = 64;
  constexpr int kLeastEqualWaves = 12;
  const plan::Geometry& geometry = problem.geometry;
  // Both measured 2 to 3% slower. A dense mask may also need two main kernels.
  if (problem.is_deterministic() || !geometry.dense_masks.empty()) return false;
  const int64_t units =
      int64_t{geometry.batch.rows} * geometry.batch.sequences_a_row() * ticket_heads(problem, sharing);
  const bool suits_equal_jobs =
      units >= kLeastEqualUnits && sharing.most_tickets >= int64_t{kLeastEqualWaves} * sharing.clusters;
  return problem.q.vectors() * kernel.head_size >= kLeastSums &&
         (geometry.has_equal_jobs() ? suits_equal_jobs : units >= kLeastUnits);
}

cuda::SidePasses plan_side_passes(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  // What a multiprocessor could multiply while it moves a byte, allowing for the last pass's late start. Values from
  // 100 to 190 were within 4% of it.
  constexpr double kOperationsAByte = 140;
  constexpr int kPartThatFillsMemory = 4;  // a quarter of the multiprocessors can read at its full speed
  // The last pass would take the spare multiprocessors.
  if (!kernel.has_side_passes || problem.spare_processors > 0 || problem.accumulates) return {};
  if (sharing.owners_write_dq || !lists_backward_jobs(problem, sharing) ||
      !gains_from_side_passes(problem, kernel, sharing))
    return {};
  const double step_operations =
      2.0 * kernel.tile.queries * kernel.tile.keys * (3 * kernel.head_size + 2 * kernel.value_size);
  const auto finishing_bytes =
      static_cast<double>(problem.q.vectors() * kernel.head_size * (sizeof(float) + sizeof(uint16_t)));
  return {.processors = sharing.clusters / kPartThatFillsMemory,
          .adders = kernel.dq_marks,
          .finishing_steps = static_cast<float>(kOperationsAByte * finishing_bytes / step_operations)};
}

plan::WorkOrder order_work(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  // Sharing the cache among heads only serves to put long tiles first, so equal tiles go one key head at a time.
  constexpr int kCacheBytes = 16 << 20;
  const plan::Geometry& geometry = problem.geometry;
  const int heads = ticket_heads(problem, sharing);
  const int per_ticket = heads_per_ticket(problem, sharing);
  const bool sweeps = can_sweep(problem, kernel, sharing);
  // What a pass streams for each token: K and V forward; Q, dO and a float32 dQ backward, for each of a ticket's heads.
  const int sizes = problem.k.size + problem.v.size;
  const int streamed_bytes_a_head = problem.is_backward ? 2 * sizes + 4 * problem.q.size : 2 * sizes;
  const int64_t streamed_bytes = int64_t{problem.is_backward ? per_ticket : 1} * streamed_bytes_a_head;
  // Rounded up to whole heads, a sweeping group should still fit two waves.
  const int last_tickets = sweeps ? 15 * sharing.clusters / 8 : 2 * sharing.clusters;
  const auto cached_keys = static_cast<int>(kCacheBytes / streamed_bytes);
  // Short equal jobs are bound by q and out, in which a token's heads lie together. So all heads take turns, if they
  // fit.
  const bool mixes_all_heads = !problem.is_backward && geometry.has_equal_jobs() &&
                               geometry.batch.keys < kLongRowKeys &&
                               cached_keys / std::max(geometry.batch.keys, 1) >= problem.k.heads;
  return {.band = geometry.band,
          .heads = heads,
          .heads_per_key_head = problem.is_backward ? 1 : heads / std::max(problem.k.heads, 1),
          .heads_per_ticket = per_ticket,
          .cached_keys = geometry.has_equal_tiles() && !mixes_all_heads ? 0 : cached_keys,
          .least_last_tickets = geometry.has_equal_tiles() ? 0 : last_tickets,
          .keeps_order = keeps_order(problem),
          .sweeping_tickets = sweeps ? sharing.clusters : 0,
          .sequences_are_waves = sequences_are_waves(problem, sharing)};
}

}  // namespace

int heads_per_key_head(const Problem& problem) { return std::max(problem.q.heads / std::max(problem.k.heads, 1), 1); }

int64_t count_seen_keys(const plan::Geometry& geometry) {
  const plan::Region band = geometry.band.within(geometry.batch.uniform_sequence(0));
  return std::min<int64_t>(geometry.batch.keys / geometry.batch.sequences_a_row(), int64_t{band.upper} - band.lower);
}

int usable_processors(const Problem& problem, const DeviceInfo& info) {
  return std::max(info.processors - problem.spare_processors, 0);
}

int count_residents(const Kernel& kernel, const DeviceInfo& info) {
  return std::min(info.processor_shared_bytes / (kernel.shared_kib * 1024), kernel.residents);
}

plan::PackedHeads pack_heads(const Problem& problem, double least_saving) {
  constexpr int kLongSequence = 2048;  // whose last tile hardly counts
  const plan::Geometry& geometry = problem.geometry;
  const int queries = geometry.batch.queries / geometry.batch.sequences_a_row();
  // Packing changes the order of a row's sums, and follows from the whole batch.
  if (problem.is_backward || problem.is_deterministic() || heads_per_key_head(problem) == 1 || queries >= kLongSequence)
    return {};
  if (plan::Plan(geometry, {plan::PackedHeads::kRows, 1}, nullptr).pattern_heads > 1) return {};
  return plan::PackedHeads::choose(heads_per_key_head(problem), queries, geometry.batch.q_bounds.data != nullptr,
                                   least_saving);
}

WorkSharing share_work(const Problem& problem, const Kernel& kernel, const DeviceInfo& info) {
  WorkSharing sharing;
  if (kernel.tile.queries == plan::PackedHeads::kRows) sharing.packed = pack_heads(problem);
  sharing.tile = {sharing.packed.queries(kernel.tile.queries), kernel.tile.keys};
  if (kernel.has_mixed_rows) {
    sharing.packed.count = count_mixed_heads(problem, kernel.tile.queries);
    sharing.tile.queries /= sharing.packed.count;
  }
  sharing.plan_rows = plan::Plan(problem.geometry, sharing.tile, nullptr).max_rows;
  sharing.piece_rows = std::min(sharing.tile.queries, problem.geometry.batch.queries) * sharing.packed.count;
  sharing.clusters = std::max(usable_processors(problem, info) * count_residents(kernel, info) / kernel.blocks, 1);
  sharing.relay_legs = count_relay_legs(problem, kernel, sharing);
  sharing.most_tickets = sharing.plan_rows * ticket_heads(problem, sharing);
  sharing.owners_write_dq = owners_write_dq(problem, kernel);
  sharing.side = plan_side_passes(problem, kernel, sharing);
  if (!sharing.side) sharing.last_wave = cut_last_wave(problem, kernel, sharing);
  sharing.clusters =
      static_cast<int>(std::min<int64_t>(sharing.most_tickets * sharing.last_wave.most_pieces, sharing.clusters));
  // No ticket may be kept for a block that has yet to start, if jobs wait for earlier ones, or if another kernel may
  // be holding its multiprocessor.
  sharing.deals_first_tickets =
      !keeps_order(problem) && sharing.relay_legs == 1 && problem.spare_processors == 0 && !sharing.side;
  // Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
  sharing.counts_tickets =
      !sharing.deals_first_tickets || (sharing.most_tickets > sharing.clusters && !problem.geometry.has_equal_jobs());
  sharing.order = order_work(problem, kernel, sharing);
  sharing.listed_jobs = count_listed_jobs(problem, kernel, sharing);
  return sharing;
}

}  // namespace spanattn::route

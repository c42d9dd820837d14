#include "route/relay_legs.hpp"

#include <algorithm>
#include <cmath>

namespace spanattn::route {
namespace {

// The plan is transposed, so its keys are the queries.
int mean_queries(const plan::Batch& batch) { return batch.keys / batch.sequences_a_row(); }

// Those that leave two heads or more to a ticket. Beyond these, short jobs mostly wait for each other.
int legs_of_few_heads(int heads) {
  for (int legs = 4; legs > 1; --legs) {
    if (heads % legs == 0 && heads / legs >= 2) return legs;
  }
  return 1;
}

// In steps of the main loop.
double estimate_time(const Problem& problem, const WorkSharing& sharing, int legs) {
  constexpr double kStepsOfALeg = 5;     // beyond those of a ticket that has its key head to itself
  constexpr double kStepsOfARelay = 16;  // to clear its counts, and round its sums
  const plan::Geometry& geometry = problem.geometry;
  const int64_t seen = count_seen_keys(geometry);
  const bool are_alike =
      geometry.has_equal_jobs() || (geometry.pattern.empty() && 2 * seen <= mean_queries(geometry.batch));
  const double waves = static_cast<double>(sharing.plan_rows * problem.k.heads * legs) / sharing.clusters;
  const double steps = static_cast<double>(seen) / sharing.tile.keys * heads_per_key_head(problem) / legs;
  // Of packed sequences. It is a guess, since only the device may know their lengths.
  const double longest_over_mean = std::min(geometry.batch.sequences_a_row(), 2);
  const double extra = legs > 1 ? kStepsOfARelay + kStepsOfALeg * (waves + legs) : 0;
  // Otherwise the mean ticket is taken to be half the longest, as under a causal mask.
  return extra + steps * (are_alike ? std::ceil(waves) : std::max(waves / 2, longest_over_mean));
}

int legs_that_fill_the_gpu(const Problem& problem, const WorkSharing& sharing) {
  constexpr int kMostLegs = 16;
  int best = 1;
  for (int legs = 2; legs <= kMostLegs; ++legs) {
    if (heads_per_key_head(problem) % legs == 0 &&
        estimate_time(problem, sharing, legs) < 0.9 * estimate_time(problem, sharing, best))
      best = legs;
  }
  return best;
}

// Where the blocks of a long sequence drift apart, L2 holds the queries of only a few heads a ticket.
int legs_that_fit_the_cache(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  constexpr int kLongSequence = 4096;
  const plan::Geometry& geometry = problem.geometry;
  const plan::Batch& batch = geometry.batch;
  const int heads = heads_per_key_head(problem);
  if (geometry.has_equal_tiles() || count_seen_keys(geometry) < kLongSequence) return 1;
  if (!geometry.pattern.empty()) return legs_of_few_heads(heads);
  if (!kernel.can_sweep) return kernel.head_size > 192 ? legs_of_few_heads(heads) : 1;  // the others are slow enough
  // Sweeps stay in step if each sequence has over a wave of tickets, and roughly if it has about one.
  const int64_t tickets =
      int64_t{ceil_div(batch.queries / batch.sequences_a_row(), sharing.tile.queries)} * problem.k.heads;
  if (batch.rows * batch.sequences_a_row() == 1 || tickets > sharing.clusters) return 1;
  for (const int legs : {1, 2}) {
    if (heads % legs == 0 && heads / legs <= 4 && legs < heads && sharing.nearly_fills_wave(tickets * legs))
      return legs;
  }
  return legs_of_few_heads(heads);
}

}  // namespace

int count_relay_legs(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing) {
  const plan::Geometry& geometry = problem.geometry;
  if (!problem.is_backward || heads_per_key_head(problem) == 1) return 1;
  // Where each head has its own order of tiles, a leg's ticket could come before the one that it waits for.
  if (plan::Plan(geometry, sharing.tile, nullptr).pattern_heads > 1) return 1;
  // The order of the sums must not follow from the batch.
  if (problem.is_deterministic()) return legs_of_few_heads(heads_per_key_head(problem));
  if (mean_queries(geometry.batch) <= kLargestShortMean || (kernel.can_cut && geometry.has_equal_jobs())) return 1;
  return std::max(legs_that_fill_the_gpu(problem, sharing), legs_that_fit_the_cache(problem, kernel, sharing));
}

}  // namespace spanattn::route

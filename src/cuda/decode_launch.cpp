#include "cuda/decode_launch.hpp"

#include <algorithm>
#include <bit>

#include "cuda/launch.hpp"
#include "cuda/merge_splits.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm80/decode/config.hpp"

namespace spanattn::cuda {
namespace {

using plan::Decoding;

KernelChoice decode_kernels() {
  using namespace sm80;  // NOLINT(google-build-using-namespace): the table names its kernels
  static const std::initializer_list<KernelImage> kernels{
#include "sm80_decode_kernels.inc"
  };
  return {kernels};
}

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

bool can_decode(const Problem& problem) {
  constexpr int64_t kMostCount = 1 << 26;  // costs, slots and blocks are ints
  const plan::Geometry& geometry = problem.geometry;
  return geometry.pattern.empty() && problem.options.addend_count == 0 && !problem.options.dropout.is_active() &&
         problem.q.vectors() > 0 && int64_t{Decoding::count_sequences(geometry.batch)} * problem.q.heads < kMostCount;
}

// With deterministic=True, which kernel serves a sequence and how may depend on nothing but its own lengths.
Decoding pack_rows(const Problem& problem) {
  const int group = problem.q.heads / problem.k.heads;
  const auto packs_for = [&](int queries) { return ceil_div(group, Decoding::kRows / queries); };
  // Each pack reads K and V again, as does each tile of the forward kernel.
  const plan::PackedHeads forward = pack_heads(problem);
  const int forward_tiles =
      group / forward.count * ceil_div(problem.q.tokens, forward.queries(plan::PackedHeads::kRows));
  const bool spreads = !problem.is_deterministic && !problem.geometry.batch.is_packed &&
                       problem.q.tokens <= Decoding::kMostQueries && packs_for(problem.q.tokens) <= forward_tiles;
  const int packs = packs_for(spreads ? problem.q.tokens : 1);
  const int packed_heads = ceil_div(group, packs);
  return {.band = problem.geometry.band,
          .heads = problem.q.heads,
          .heads_per_key_head = group,
          .packed_heads = packed_heads,
          .most_queries = std::min({Decoding::kRows / packed_heads, Decoding::kMostQueries, problem.q.tokens})};
}

// Only the device knows whether a batch of varying lengths holds a short sequence.
bool may_mix(const Problem& problem) {
  const plan::Batch& batch = problem.geometry.batch;
  const int queries = batch.whole_queries.size() / batch.sequences_a_row();
  const int keys = batch.whole_keys.size() / batch.sequences_a_row();
  const bool is_like_a_cache = keys / 4 >= queries && (queries <= 8 || keys >= 1024);
  return batch.q_bounds && (problem.is_deterministic || problem.pages || is_like_a_cache);
}

}  // namespace

DecodeLaunch::DecodeLaunch(const Problem& problem, Arena& workspace) : problem_(problem) {
  if (!can_decode(problem)) return;
  decoding_ = pack_rows(problem);
  if (!serves_all() && !may_mix(problem)) return;
  kernel_ = &choose_kernel(problem, decode_kernels(), /*is_general=*/true);

  // Up to here, cutting saves less than the merge's launch costs.
  constexpr int kShortKeys = 256;
  const plan::Batch& batch = problem.geometry.batch;
  const bool keys_are_queries =
      batch.q_bounds && batch.q_bounds == batch.k_bounds && batch.whole_keys.size() == batch.whole_queries.size();
  const int most_keys = keys_are_queries ? decoding_.most_queries : batch.keys;
  decoding_.has_fixed_cuts = problem.is_deterministic || most_keys <= kShortKeys;
  decoding_.step_bits =
      decoding_.has_fixed_cuts ? Decoding::kFixedStepBits : static_cast<int>(std::bit_width(kernel_->tile.keys - 1U));

  const int memory = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, problem.device.index);
  const int blocks = usable_processors(problem) * std::min(memory / kernel_->shared_bytes, kernel_->residents);
  decoding_.shares = clamp_to(count_steps(batch, decoding_.step_bits), 1,
                              count_shares(batch, std::max(blocks / decoding_.packs(), 1)));
  if (most_keys > 1 << decoding_.step_bits) take_slots(workspace);
}

void DecodeLaunch::take_slots(Arena& workspace) {
  const plan::Batch& batch = problem_.geometry.batch;
  const bool is_fixed = decoding_.has_fixed_cuts;
  slots_ = Slots(is_fixed ? count_steps(batch, decoding_.step_bits) : 2 * decoding_.shares,
                 decoding_.most_queries * decoding_.heads, problem_.v.size, workspace);
  split_count_ = is_fixed ? Decoding::count_sequences(batch) : decoding_.shares;
  splits_ = workspace.take<plan::Split>(split_count_);
}

void DecodeLaunch::run(const plan::Plan& plan, const ForwardParams& common) const {
  DecodeParams params{common, decoding_, splits_, split_count_};
  params.schedule.plan = plan;
  params.slots = slots_;
  params.changes = ScoreChanges(problem_);
  params.scale = params.changes.scale_after(problem_.scale);
  // No block visits the sequences that are left to the forward kernel.
  if (decoding_.has_fixed_cuts && plan.batch.q_bounds) clear(splits_, split_count_, problem_.stream);
  launch_kernel(*kernel_, decoding_.shares * decoding_.packs(), &params, problem_);
  if (split_count_ > 0) merge_decoded(params, problem_);
}

}  // namespace spanattn::cuda

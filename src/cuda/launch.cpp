#include "cuda/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

void allow_shared_memory(const KernelImage& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, bool> is_allowed;
  const std::scoped_lock lock(mutex);
  bool& allowed = is_allowed[{kernel.function, device}];
  if (allowed) return;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
        "loading the attention kernel");
  allowed = true;
}

// Whether all rows of a sequence visit the same tiles.
bool tiles_are_equal(const plan::Geometry& geometry) {
  return geometry.band == plan::Band{} && geometry.pattern.empty();
}

bool has_equal_jobs(const plan::Geometry& geometry) { return tiles_are_equal(geometry) && geometry.batch.is_uniform(); }

}  // namespace

const KernelImage& choose_kernel(const Problem& problem, KernelChoice choice, bool is_general) {
  const auto misfit = [&](const KernelImage& kernel) {
    const bool holds = kernel.dtype == problem.q.dtype && kernel.is_general == is_general &&
                       kernel.head_size >= problem.q.size && kernel.value_size >= problem.v.size;
    return std::array{holds ? 0 : 1, kernel.head_size, kernel.purpose == choice.purpose ? 0 : 1,
                      kernel.purpose == Purpose::kAny ? 0 : 1};
  };
  const auto best = std::ranges::min_element(choice.kernels, {}, misfit);
  if (best == choice.kernels.end() || misfit(*best)[0] != 0)
    throw Failure(SPANATTN_UNSUPPORTED, "SPANATTN_KERNEL_FILTER left this call's kernel out of the build");
  return *best;
}

int usable_processors(const Problem& problem) {
  return std::max(device_attribute(cudaDevAttrMultiProcessorCount, problem.device.index) - problem.spare_processors, 0);
}

void launch_kernel(const KernelImage& kernel, int clusters, void* params, const Problem& problem) {
  auto* stream = static_cast<cudaStream_t>(problem.stream);
  allow_shared_memory(kernel, problem.device.index);
  const bool starts_early =
      kernel.starts_early && device_attribute(cudaDevAttrComputeCapabilityMajor, problem.device.index) == 9;
  const auto blocks = static_cast<unsigned>(kernel.blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters * blocks),
                                 .blockDim = dim3(kernel.threads),
                                 .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                 .stream = stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1     ? 2U
                                             : starts_early ? 1U
                                                            : 0U};
  check(cudaLaunchKernelExC(&shape, kernel.function, &params), "launching the attention kernel");
}

Launches::Launches(const Problem& problem, Variants variants, KernelChoice choice, Arena& workspace)
    : problem_(problem),
      general_(variants == Variants::kLean ? nullptr : &choose_kernel(problem, choice, true)),
      lean_(variants == Variants::kGeneral ? nullptr : &choose_kernel(problem, choice, false)),
      heads_per_ticket_(problem.is_backward ? std::max(problem.q.heads / std::max(problem.k.heads, 1), 1) : 1) {
  if (general_ != nullptr && lean_ != nullptr && general_->tile != lean_->tile) lean_ = nullptr;
  plan_rows_ = plan::Plan(problem.geometry, kernel().tile, nullptr).max_rows;
  const int64_t most_tickets = plan_rows_ * ticket_heads();
  clusters_ = std::max(usable_processors(problem) * kernel().residents / kernel().blocks, 1);
  cut_last_wave(most_tickets, workspace);
  clusters_ = static_cast<int>(std::min<int64_t>(most_tickets * last_wave_.most_pieces, clusters_));
  // Equal jobs are as well dealt in rotation, which spares a launch to clear the counter.
  if (keeps_order() || (most_tickets > clusters_ && !has_equal_jobs(problem.geometry)))
    taken_tickets_ = workspace.take<int>(1);
}

void Launches::cut_last_wave(int64_t most_tickets, Arena& workspace) {
  // Shorter rows save less than the merge's launch costs, and after more waves the last hardly counts.
  constexpr int kLeastKeys = 4096;
  constexpr int kMostWaves = 64;
  constexpr int kMostPieces = 32;
  const plan::Geometry& geometry = problem_.geometry;
  const plan::Batch& batch = geometry.batch;
  // Forward, a sink would count in every piece. Backward, a ticket's heads must be cut alike.
  const bool can_cut = problem_.is_backward ? general_ == nullptr && lean_->can_cut && has_equal_jobs(geometry)
                                            : problem_.options.sinks.rows == 0;
  if (!can_cut || problem_.is_deterministic) return;
  const int mean_keys = batch.keys / batch.sequences_a_row();
  const plan::Region band = geometry.band.within(batch.uniform_sequence(0));
  const int64_t band_keys = int64_t{band.upper} - band.lower;
  if (std::min<int64_t>(mean_keys, band_keys) < kLeastKeys || most_tickets > int64_t{kMostWaves} * clusters_) return;
  // Elsewhere the last tickets are short already.
  const bool ends_with_long_rows =
      geometry.band == plan::Band{} || batch.keys / 2 >= batch.queries || 2 * most_tickets <= clusters_;
  if (!ends_with_long_rows) return;

  const int most_pieces = batch.keys / (kernel().tile.keys * plan::LastWave::kLeastPieceTiles);
  plan::LastWave wave{.clusters = clusters_, .slots = clusters_, .most_pieces = std::min(most_pieces, kMostPieces)};
  const int rows = std::min(kernel().tile.queries, batch.queries);
  if (!batch.q_bounds) {
    const plan::LastWave::Cut cut =
        wave.cut(batch.rows * ceil_div(batch.queries, kernel().tile.queries) * ticket_heads());
    wave.slots = cut.pieces > 1 ? cut.tickets - cut.whole_tickets : 0;
  } else if (!problem_.pages) {
    // Only the device knows whether they are needed, so they take under 2% of the inputs' bytes.
    const int64_t inputs =
        problem_.q.vectors() * problem_.q.size + problem_.k.vectors() * (problem_.k.size + problem_.v.size);
    wave.slots = clamp_to(inputs / 104 / std::max(rows * (problem_.v.size + 2), 1), 0, clusters_);
  }
  if (wave.slots < 2) return;
  last_wave_ = wave;
  // Backward, a row has dK and then dV.
  const int dk_width = problem_.is_backward ? ceil_div(problem_.k.size, 8) * 8 : 0;
  slots_ = Slots(wave.slots, rows, dk_width + problem_.v.size, workspace);
}

// See plan::WorkOrder::sweeping_tickets.
bool Launches::sweeps() const {
  const plan::Geometry& geometry = problem_.geometry;
  const plan::Band& band = geometry.band;
  const bool is_causal =
      band != plan::Band{} && std::min(band.top_left.upper, band.bottom_right.upper) == plan::kMaxTokens;
  // The kernel reaches another head's dQ by adding to a query.
  const bool heads_are_near = int64_t{heads_per_ticket_} * problem_.q.tokens < INT32_MAX / 16;
  // Shorter sequences stay in the cache anyway.
  const bool is_long = geometry.batch.keys / geometry.batch.sequences_a_row() >= 2048;
  return kernel().can_sweep && is_long && general_ == nullptr && heads_per_ticket_ > 1 && !keeps_order() && is_causal &&
         geometry.pattern.empty() && heads_are_near;
}

Schedule Launches::schedule(const plan::Plan& plan) const {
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
  return {.taken_tickets = taken_tickets_,
          .order = {.band = geometry.band,
                    .heads = heads,
                    .heads_per_key_head = heads / problem_.k.heads,
                    .heads_per_ticket = heads_per_ticket_,
                    .cached_keys = tiles_are_equal(geometry) ? 0 : static_cast<int>(kCacheBytes / streamed_bytes),
                    .least_last_tickets = least_last_tickets,
                    .keeps_order = keeps_order(),
                    .sweeping_tickets = sweeps() ? clusters_ : 0},
          .last_wave = last_wave_,
          .plan = plan,
          .pattern = geometry.pattern};
}

void Launches::reset() const { clear(taken_tickets_, taken_tickets_ == nullptr ? 0 : 1, problem_.stream); }

void Launches::launch(const KernelImage& kernel, ForwardParams& params) const {
  params.slots = slots_;
  launch_kernel(kernel, clusters_, &params, problem_);
  if (last_wave_.most_pieces > 1) merge_last_wave(params, problem_);
}

void Launches::launch(const KernelImage& kernel, BackwardParams& params) const {
  if (last_wave_.most_pieces == 1) return launch_kernel(kernel, clusters_, &params, problem_);
  const auto in_slots = [&](int first_column, int size) {
    return TokenTensor{.data = slots_.values + first_column,
                       .dtype = SPANATTN_FLOAT32,
                       .size = size,
                       .batch_stride = int64_t{slots_.rows} * slots_.width,
                       .token_stride = slots_.width};
  };
  params.cut = last_wave_.cut(static_cast<int>(plan_rows_) * ticket_heads());
  params.dk_slots = in_slots(0, params.dk.size);
  params.dv_slots = in_slots(ceil_div(params.dk.size, 8) * 8, params.dv.size);
  launch_kernel(kernel, clusters_, &params, problem_);
  merge_last_wave(params, problem_);
}

}  // namespace spanattn::cuda

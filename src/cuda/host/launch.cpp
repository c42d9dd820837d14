#include "cuda/host/launch.hpp"

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/kernels/claims.hpp"
#include "cuda/kernels/image.hpp"
#include "cuda/support/list_jobs.hpp"
#include "cuda/support/merge_splits.hpp"
#include "cuda/support/side_passes.hpp"

namespace spanattn::cuda {
namespace {

template <class Params>
void launch(const Kernel& kernel, int clusters, const Params& params, const Problem& problem) {
  const auto found = kernel_images().find({kernel.name, problem.q.dtype});
  if (found == kernel_images().end())
    throw Failure(SPANATTN_UNSUPPORTED, join("SPANATTN_KERNEL_FILTER left ", kernel.name, " out of the build"));
  const KernelImage& image = found->second;
  const Grid grid{.problem = problem,
                  .function = image.function,
                  .clusters = clusters,
                  .threads = kernel.threads,
                  .cluster_blocks = kernel.blocks,
                  .shared_bytes = image.shared_bytes,
                  .starts_early = kernel.starts_early};
  std::get<Launcher<Params>>(image.launcher)(kernel, grid, params);
}

Schedule schedule_of(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                     const route::MainScratch& scratch) {
  const route::WorkSharing& sharing = route.sharing;
  Schedule schedule{.taken_tickets = scratch.taken_tickets,
                    .dealt_tickets = sharing.deals_first_tickets ? sharing.clusters : 0,
                    .jobs = scratch.jobs,
                    .order = sharing.order,
                    .last_wave = sharing.last_wave,
                    .packed = sharing.packed,
                    .plan = plan,
                    .pattern = problem.geometry.pattern,
                    .heads_per_key_head = Divisor(route::heads_per_key_head(problem))};
  schedule.plan.skips_short = route.short_kernel != nullptr;
  return schedule;
}

template <class Params>
void launch_short_kernel(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                         int warps_a_sequence, Params& params) {
  params.schedule.order.band = problem.geometry.band;
  params.schedule.plan = plan;
  params.scale = problem.scale;
  const int64_t warps = int64_t{plan::count_segments(plan)} * warps_a_sequence;
  launch(*route.short_kernel, static_cast<int>(ceil_div<int64_t>(warps, kShortWarps)), params, problem);
}

Schedule start_schedule(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                        const route::MainScratch& scratch) {
  const Schedule schedule = schedule_of(problem, route, plan, scratch);
  if (scratch.jobs != nullptr) {
    list_jobs(schedule, route.sharing.listed_jobs, problem);
  } else if (scratch.taken_tickets != nullptr) {
    clear(scratch.taken_tickets, 1, problem.stream);
  }
  return schedule;
}

template <class Params>
void launch_variants(const Problem& problem, const route::Route& route, Params& params) {
  const route::WorkSharing& sharing = route.sharing;
  const auto launch_one = [&](const Kernel& kernel, Runs beside_the_other) {
    params.schedule.runs = route.lean != nullptr && route.general != nullptr ? beside_the_other : Runs::kAlways;
    launch(kernel, sharing.clusters, params, problem);
    if (sharing.cuts_last_wave()) merge_last_wave(params, problem);
  };
  params.changes = ScoreChanges(problem);
  if (route.lean != nullptr) {
    params.scale = problem.scale;
    launch_one(*route.lean, Runs::kUnlessMasksAdd);
  }
  if (route.general != nullptr) {
    params.scale = params.changes.scale_after(problem.scale);
    launch_one(*route.general, Runs::kIfMasksAdd);
  }
}

MixedParams mixed_params(const Problem& problem, const ForwardParams& common, Walk walk) {
  MixedParams params{common, walk};
  params.listing = problem.listing;
  params.stored = StoredKeys(problem);
  params.max_scores = problem.max_scores;
  return params;
}

TokenTensor columns_of(const PieceResults& results, int first, int size) {
  return {.data = results.values + first,
          .dtype = SPANATTN_FLOAT32,
          .size = size,
          .batch_stride = int64_t{results.rows} * results.width,
          .token_stride = results.width};
}

}  // namespace

void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, ForwardParams params) {
  params.results = scratch.results;
  params.schedule = start_schedule(problem, route, plan, scratch);
  if (!route.main_kernel()->has_mixed_rows) return launch_variants(problem, route, params);
  MixedParams mixed = mixed_params(problem, params, Walk::kTickets);
  launch_variants(problem, route, mixed);
}

void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, BackwardParams params) {
  if (route.sharing.cuts_last_wave()) {
    params.cut = route.sharing.last_wave.cut(static_cast<int>(route.sharing.most_tickets));
    params.dk_results = columns_of(scratch.results, 0, params.dk.size);
    params.dv_results = columns_of(scratch.results, PieceResults::width_for(params.dk.size), params.dv.size);
  }
  params.side = scratch.side;
  params.schedule = start_schedule(problem, route, plan, scratch);
  if (params.side) prepare_beside(problem, params, route.sharing.clusters);
  launch_variants(problem, route, params);
  if (params.side) finish_beside(problem, params);
}

void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, EightBitParams params) {
  params.results = scratch.results;
  params.schedule = start_schedule(problem, route, plan, scratch);
  launch_variants(problem, route, params);
}

void launch_short(const Problem& problem, const route::Route& route, const plan::Plan& plan, ForwardParams params) {
  launch_short_kernel(problem, route, plan, problem.q.heads, params);
}

void launch_short(const Problem& problem, const route::Route& route, const plan::Plan& plan, BackwardParams params) {
  launch_short_kernel(problem, route, plan, plan::kShortTokens / kWarpRows * problem.k.heads, params);
}

void launch_decoder(const Problem& problem, const route::Route& route, const route::ForwardWorkspace& workspace,
                    const ForwardParams& common) {
  const plan::Decoding& decoding = route.decode.decoding;
  const Walk walk = problem.listing ? Walk::kLists : route.decode.even_cut.jobs > 0 ? Walk::kRows : Walk::kShares;
  MixedParams params = mixed_params(problem, common, walk);
  params.decoding = decoding;
  params.splits = workspace.splits;
  params.split_count = route.decode.split_count;
  params.even_cut = route.decode.even_cut;
  params.schedule.plan = workspace.own_plan;
  params.results = workspace.decoded;
  params.changes = ScoreChanges(problem);
  params.scale = params.changes.scale_after(problem.scale);
  // No block visits the sequences that are left to the forward kernel.
  if (decoding.has_fixed_cuts && problem.geometry.batch.q_bounds)
    clear(params.splits, params.split_count, problem.stream);
  launch(*route.decoder, route.decode.blocks, params, problem);
  if (params.split_count > 0) merge_decoded(params, problem);
}

void launch_listed(const Problem& problem, const route::Route& route, const BackwardParams& common) {
  ListedBackwardParams params{common, route.decode.decoding, problem.listing};
  params.schedule.plan.batch = problem.geometry.batch;
  params.changes = ScoreChanges(problem);
  params.scale = params.changes.scale_after(problem.scale);
  if (route.decode.blocks > 0) launch(*route.general, route.decode.blocks, params, problem);
}

}  // namespace spanattn::cuda

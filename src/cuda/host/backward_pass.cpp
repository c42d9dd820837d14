#include "cuda/host/launch.hpp"
#include "cuda/host/passes.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/support/copy.hpp"
#include "route/needs.hpp"

namespace spanattn::cuda {
namespace {

// A saved peak is a raw product with the scale's sign, or a score if the forward kernel changed its scores. The
// backward kernel wants it as it has its own.
PeakFactor peak_factor(const Problem& problem, const route::Route& route, const plan::Plan& plan) {
  const PeakFactor lean{problem.scale.sign, problem.scale.with_sign()};
  if (!ScoreChanges(problem).is_needed) return lean;
  if (!route::Needs(problem).only_masks_add()) return {1, 1};
  PeakFactor either = route.lean != nullptr ? lean : PeakFactor{problem.scale.natural, 1};
  either.unless = plan.masks_add;
  return either;
}

void clear_sums(const Problem& problem, const route::BackwardWorkspace& workspace) {
  if (workspace.rows.written != nullptr)
    clear(workspace.rows.written, workspace.rows.count_stretches(), problem.stream);
  clear(workspace.dq_marks, workspace.mark_count, problem.stream);
  clear(workspace.relay_counts, workspace.relay_count, problem.stream);
  if (problem.accumulates) copy_unless_same(problem.dq, workspace.dq, problem.stream);
  if (problem.listing) {
    for (const TokenTensor& sums : {workspace.dk, workspace.dv})
      clear(static_cast<float*>(sums.data), sums.vectors() * sums.size, problem.stream);
    return;
  }
  if (problem.accumulates) {
    copy_unless_same(problem.dk, workspace.dk, problem.stream);
    copy_unless_same(problem.dv, workspace.dv, problem.stream);
    return;
  }
  for (const Addend& addend : problem.options.addends)
    clear(static_cast<float*>(addend.gradient.data), addend.gradient_size, problem.stream);
}

}  // namespace

void backward(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory) {
  const DeviceScope scope(problem.device.index);
  const route::BackwardWorkspace workspace(problem, route, memory);
  copy_unless_same(problem.q, workspace.q, problem.stream);
  copy_unless_same(problem.k, workspace.k, problem.stream);
  copy_unless_same(problem.v, workspace.v, problem.stream);
  copy_unless_same(problem.out, workspace.out, problem.stream);
  copy_unless_same(problem.out_residual, workspace.out_residual, problem.stream);
  copy_unless_same(problem.dout, workspace.dout, problem.stream);
  clear_sums(problem, workspace);

  const BackwardParams params{
      .q = workspace.q,
      .k = workspace.k,
      .v = workspace.v,
      .dout = workspace.dout,
      .dk = workspace.dk,
      .dv = workspace.dv,
      .rows = workspace.rows,
      .sources = {workspace.out, workspace.out_residual, problem.weight_excess, workspace.dout, problem.lse,
                  problem.lse_parts, problem.lse_residual, problem.dlse, peak_factor(problem, route, plan)},
      .dq = {workspace.dq, problem.scale.with_sign(), problem.accumulates},
      .owners_write_dq = route.sharing.owners_write_dq,
      .dq_marks = workspace.dq_marks,
      .relay_counts = workspace.relay_counts,
      .ticket_heads = Divisor(route.sharing.order.heads_per_ticket),
      .value_factor = probability_unit(problem.q.dtype) * problem.options.dropout.factor};
  if (route.short_kernel != nullptr) launch_short(problem, route, plan, params);
  const bool has_side_passes = static_cast<bool>(route.sharing.side);
  if (!has_side_passes) prepare_rows(problem, params.sources, params.rows);
  if (problem.k.vectors() > 0 && !route.is_all_short)
    problem.listing ? launch_listed(problem, route, params) : launch_main(problem, route, plan, workspace.main, params);
  // Side passes leave out the queries that no ticket has.
  const bool has_rest = !has_side_passes || params.rows.written != nullptr;
  if (has_side_passes && has_rest) prepare_rows(problem, params.sources, params.rows);
  if (has_rest) finish_dq(problem, params.rows, params.dq);
  write_dsinks(problem, workspace.rows);

  copy_unless_same(workspace.dq, problem.dq, problem.stream);
  if (problem.listing) {
    write_sums(workspace.dk, problem.dk, problem.scale.with_sign(), problem.accumulates, problem.stream);
    return write_sums(workspace.dv, problem.dv, 1, problem.accumulates, problem.stream);
  }
  copy_unless_same(workspace.dk, problem.dk, problem.stream);
  copy_unless_same(workspace.dv, problem.dv, problem.stream);
}

}  // namespace spanattn::cuda

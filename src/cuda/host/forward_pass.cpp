#include "cuda/host/launch.hpp"
#include "cuda/host/passes.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/support/copy.hpp"
#include "cuda/support/planner.hpp"
#include "cuda/support/quantise.hpp"

namespace spanattn::cuda {
namespace {

void prepare_keys(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                  const route::ForwardWorkspace& workspace) {
  copy_unless_same(problem.k, workspace.k, problem.stream);
  copy_unless_same(problem.v, workspace.v, problem.stream);
  if (route.precision() == SPANATTN_8BIT) quantise(problem, plan, workspace.k, workspace.v, workspace.quantised);
}

}  // namespace

void quantise_ahead(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory) {
  const DeviceScope scope(problem.device.index);
  prepare_keys(problem, route, plan, route::ForwardWorkspace(problem, route, memory));
}

void forward(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory) {
  if (problem.q.vectors() == 0) return;
  const DeviceScope scope(problem.device.index);
  const route::ForwardWorkspace workspace(problem, route, memory);
  copy_unless_same(problem.q, workspace.q, problem.stream, problem.scale.sign);
  if (problem.call.quantised == nullptr) prepare_keys(problem, route, plan, workspace);
  if (problem.merges()) copy_unless_same(problem.out, workspace.out, problem.stream);
  const ForwardParams params{.q = workspace.q,
                             .k = workspace.k,
                             .v = workspace.v,
                             .out = workspace.out,
                             .out_residual = workspace.out_residual,
                             .numbers = {problem.lse, problem.lse_parts, problem.weight_excess, problem.lse_residual},
                             .merges = problem.merges(),
                             .pages = problem.pages};
  if (route.decoder != nullptr) {
    if (route.plans_decoding(problem)) plan_on_device(problem, workspace.own_plan);
    launch_decoder(problem, route, workspace, params);
  }
  if (route.short_kernel != nullptr) launch_short(problem, route, plan, params);
  if (route.precision() == SPANATTN_8BIT) {
    launch_main(problem, route, plan, workspace.main, EightBitParams{params, workspace.quantised});
  } else if (route.main_kernel() != nullptr && !route.is_all_short) {
    launch_main(problem, route, route.takes_plan ? plan : workspace.own_plan, workspace.main, params);
  }
  copy_unless_same(workspace.out, problem.out, problem.stream);
  copy_unless_same(workspace.out_residual, problem.out_residual, problem.stream);
}

}  // namespace spanattn::cuda

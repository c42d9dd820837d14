#include "api/passes.hpp"

#include "api/call.hpp"
#include "api/devices.hpp"
#include "api/faults.hpp"
#include "api/views.hpp"
#include "cpu/passes.hpp"
#include "cuda/host/passes.hpp"
#include "cuda/support/audit.hpp"
#include "cuda/support/planner.hpp"
#include "plan/host_planner.hpp"
#include "route/backends.hpp"
#include "route/route.hpp"

namespace spanattn::api {
namespace {

// A valid call that a back end serves.
struct RoutedCall {
  explicit RoutedCall(const spanattn_call* call)
      : problem(check_call(call)), info(describe(problem.device)), route(route::route(problem, info)) {
    if (route.backend == SPANATTN_AUTO) throw Failure(SPANATTN_UNSUPPORTED, reason());
    if (problem.call.quantised != nullptr && route.quantised_bytes == 0)
      bad_value("quantised is given, but no kernel that takes both K and V in 8 bits serves this call");
  }

  [[nodiscard]] std::string reason() const { return route::reason_for(route, problem, info); }

  // Laid out in the caller's memory, for a native back end.
  [[nodiscard]] plan::Plan checked_plan() const {
    if (route.backend == SPANATTN_PORTABLE || route.backend == SPANATTN_TRITON) {
      throw Failure(SPANATTN_UNSUPPORTED, join("this call needs the ", route::backend_by_id(route.backend).name,
                                               " back end, which only the Python package has: ", reason()));
    }
    check_buffer("plan", given.plan, given.plan_bytes, route.plan_bytes, problem.device);
    return route.takes_plan ? plan::Plan(problem.geometry, route.tile, given.plan) : plan::Plan();
  }

  void check_memory() const {
    check_buffer("workspace", given.workspace, given.workspace_bytes, route.workspace_bytes, problem.device);
    if (given.quantised != nullptr)
      check_buffer("quantised", given.quantised, given.quantised_bytes, route.quantised_bytes, problem.device);
  }

  Problem problem;
  const spanattn_call& given = problem.call;
  DeviceInfo info;
  route::Route route;
};

}  // namespace

spanattn_dispatch prepare(const spanattn_call* call) {
  const RoutedCall routed(call);
  const route::Route& route = routed.route;
  spanattn_dispatch result{.backend = route.backend,
                           .tile_queries = route.tile.queries,
                           .tile_keys = route.tile.keys,
                           .plan_bytes = route.plan_bytes,
                           .workspace_bytes = route.workspace_bytes,
                           .is_fallback = route.is_fallback ? 1 : 0,
                           .precision = route.precision(),
                           .quantised_bytes = route.quantised_bytes};
  routed.reason().copy(result.reason, sizeof(result.reason) - 1);
  return result;
}

void make_plan(const spanattn_call* call) {
  const RoutedCall routed(call);
  const plan::Plan plan = routed.checked_plan();
  if (plan.bytes == 0) return;
  if (routed.route.backend == SPANATTN_CPU) return plan::plan_on_host(routed.problem.geometry, plan);
#ifdef SPANATTN_WITH_CUDA
  cuda::plan_on_device(routed.problem, plan);
#endif
}

void quantise(const spanattn_call* call) {
  const RoutedCall routed(call);
  if (routed.given.quantised == nullptr) bad_value("quantised is null; it must have room for K and V");
  routed.check_memory();
#ifdef SPANATTN_WITH_CUDA
  cuda::quantise_ahead(routed.problem, routed.route, routed.checked_plan(), routed.given.workspace);
#endif
}

void run(const spanattn_call* call, bool is_backward) {
  const RoutedCall routed(call);
  const plan::Plan plan = routed.checked_plan();
  const spanattn_call& given = routed.given;
  const Problem& problem = routed.problem;
  if (problem.is_backward != is_backward)
    bad_value("call.gradients must be given to spanattn_backward, and to it alone");
  if (given.out.rank <= 0) bad_value("out is absent; it must have q's shape with v's head size");
  if (given.dropout_p > 0 && !is_given(given.dropout_seed)) bad_value("dropout_seed is absent; dropout_p needs one");
  routed.check_memory();
  report_earlier_fault(problem.device);
  const CallAudits audits = audits_of(problem);
  if (routed.route.backend == SPANATTN_CPU) {
    refuse_faults(audits.of_mask);
    if (audits.has_lists) refuse_faults(problem.listing, problem.q.batch, problem.q.tokens);
    return is_backward ? cpu::backward(problem, plan, given.workspace) : cpu::forward(problem, plan);
  }
#ifdef SPANATTN_WITH_CUDA
  (is_backward ? cuda::backward : cuda::forward)(problem, routed.route, plan, given.workspace);
  if (audits.has_lists) cuda::audit_lists(results_of(problem), problem);
  for (const Audit& audit : audits.of_mask) cuda::audit_on_device(audit, results_of(problem), problem);
#endif
}

}  // namespace spanattn::api

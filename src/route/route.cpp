#include "route/route.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "cpu/passes.hpp"
#include "route/backends.hpp"
#include "route/needs.hpp"
#include "route/plan_limits.hpp"
#include "route/purpose.hpp"
#include "route/relay_legs.hpp"
#include "route/table.hpp"
#include "route/workspace.hpp"

namespace spanattn::route {
namespace {

// A back end's part of the table, as far as it fits the device.
struct Candidates {
  spanattn_backend backend;
  const DeviceInfo& device;
  Purpose purpose;

  // Of the first rank that has any: one that loads fewer bytes, then one that lacks some options, then by purpose, then
  // the narrowest. Null if none meets the needs.
  [[nodiscard]] const Kernel* best_for(const Needs& needs) const {
    const auto misfit = [&](const Kernel& kernel) {
      return std::tuple(!kernel.has_fp8, !kernel.takes_values_from_keys,
                        kernel.is_general && kernel.options.has_all(kScoreOptions), kernel.purpose != purpose,
                        kernel.purpose != Purpose::kAny, kernel.head_size);
    };
    const Kernel* best = nullptr;
    for (const Kernel& kernel : kernels_for(needs.pass)) {
      if (best != nullptr && rank_of(kernel) > rank_of(*best)) break;
      const bool fits = kernel.shared_kib * 1024 <= device.block_shared_bytes && (!kernel.has_fp8 || device.has_fp8());
      const bool serves = kernel.backends.has(backend) && fits && needs.are_met_by(kernel);
      if (serves && (best == nullptr || misfit(kernel) < misfit(*best))) best = &kernel;
    }
    return best;
  }
};

// The lean kernel that runs in the general one's place if the masks turn out to add nothing. The two share a plan, and
// the sums of dQ.
const Kernel* lean_beside(const Kernel& general, const Candidates& candidates, Needs needs) {
  if (!needs.only_masks_add()) return nullptr;
  needs.features = needs.features - Features{Feature::kAdditiveMask};
  needs.head_size = general.head_size;  // for the width of those sums
  const Kernel* lean = candidates.best_for(needs);
  return !lean->is_general && lean->tile == general.tile && lean->dq_layout == general.dq_layout ? lean : nullptr;
}

void add_decoding(Route& route, const Problem& problem, const DeviceInfo& info, const Candidates& candidates,
                  Needs needs) {
  needs.pass = Pass::kDecode;
  const Kernel* own = route.main_kernel();
  const Kernel* decoder = own->has_mixed_rows && problem.geometry.pattern.empty() ? own : candidates.best_for(needs);
  const std::optional decode = decoder == nullptr ? std::nullopt : share_decoding(problem, *decoder, info);
  if (!decode) return;
  route.decoder = decoder;
  route.decode = *decode;
  if (decode->serves_all(problem)) route.lean = route.general = nullptr;
}

// Null unless it is likely to pay for its launch. Its warps take one head each, so it needs many to fill the GPU.
const Kernel* short_kernel_for(const Problem& problem, const DeviceInfo& info, const Candidates& candidates,
                               Needs needs) {
  const plan::Batch& batch = problem.geometry.batch;
  const int mean_tokens = std::max(batch.queries, batch.keys) / batch.sequences_a_row();
  const int64_t key_heads = int64_t{batch.rows} * batch.sequences_a_row() * problem.k.heads;
  const auto is_wide = [](const TokenTensor& result) { return result.dtype == SPANATTN_FLOAT32; };
  if (mean_tokens > (batch.is_uniform() ? plan::kShortTokens : kLargestShortMean) || key_heads < 2 * info.processors ||
      std::ranges::any_of(std::array{problem.out, problem.dq, problem.dk, problem.dv}, is_wide))
    return nullptr;
  needs.pass = problem.is_backward ? Pass::kShortBackward : Pass::kShortForward;
  return candidates.best_for(needs);
}

void share_on_gpu(Route& route, const Problem& problem, const DeviceInfo& info, const Candidates& candidates,
                  const Needs& needs) {
  if (route.general != nullptr) route.lean = lean_beside(*route.general, candidates, needs);
  if (problem.listing) {
    route.decode = share_lists(problem, *route.general, info);
    route.tile = {1, route.general->tile.keys};
    if (!problem.is_backward) route.decoder = std::exchange(route.general, nullptr);
  } else {
    const Kernel* short_kernel = short_kernel_for(problem, info, candidates, needs);
    // A transposed plan has no segment for the queries outside every sequence.
    const plan::Batch& batch = problem.geometry.batch;
    route.is_all_short =
        short_kernel != nullptr && batch.uniform_sequence(0).is_short() && (batch.is_uniform() || !problem.is_backward);
    if (!problem.is_backward && !route.is_all_short) add_decoding(route, problem, info, candidates, needs);
    if (route.decoder == nullptr) route.short_kernel = short_kernel;
    if (route.main_kernel() != nullptr) route.sharing = share_work(problem, *route.main_kernel(), info);
    route.tile = route.decoder != nullptr ? route.decoder->tile : route.sharing.tile;
  }
  if (problem.is_backward) {
    route.workspace_bytes = BackwardWorkspace(problem, route, nullptr).bytes();
    return;
  }
  const ForwardWorkspace workspace(problem, route, nullptr);
  route.workspace_bytes = workspace.bytes();
  route.quantised_bytes = workspace.quantised.has_values ? workspace.quantised_bytes : 0;
}

void take(Route& route, const Kernel& kernel, const Problem& problem, const DeviceInfo& info,
          const Candidates& candidates, const Needs& needs) {
  route.backend = candidates.backend;
  (kernel.is_general ? route.general : route.lean) = &kernel;
  route.tile = kernel.tile;
  if (route.backend == SPANATTN_PORTABLE) {
    route.is_fallback =
        route.is_fallback || (problem.call.backend == SPANATTN_AUTO && info.device.type == SPANATTN_CUDA);
    return;
  }
  if (route.backend == SPANATTN_TRITON) {  // it is no slow back end, but a broken installation needs telling
    route.is_fallback =
        problem.call.backend == SPANATTN_AUTO && info.device.type == SPANATTN_CUDA && info.capability == 0;
    return;
  }
  if (route.backend != SPANATTN_CPU) {
    share_on_gpu(route, problem, info, candidates, needs);
  } else if (problem.is_backward) {
    route.workspace_bytes = cpu::backward_workspace_bytes(problem);
  }
  route.takes_plan = route.decoder == nullptr && !problem.listing;
  if (route.takes_plan) route.plan_bytes = checked_plan(problem.geometry, route.tile, nullptr).bytes;
}

bool is_allowed(spanattn_backend backend, const spanattn_call& call) {
  if (call.backend != SPANATTN_AUTO) return true;
  return call.allowed_backends == 0 ? backend != SPANATTN_TRITON : (call.allowed_backends >> backend & 1) != 0;
}

bool leaves_to_triton(const Problem& problem, const DeviceInfo& info, Needs needs) {
  needs.precision = SPANATTN_FULL;
  return problem.call.backend == SPANATTN_AUTO && is_allowed(SPANATTN_TRITON, problem.call) &&
         triton_beats_sm80(problem, info) && !gains_from_eight_bits(problem) &&
         Candidates{SPANATTN_TRITON, info, Purpose::kAny}.best_for(needs) != nullptr;
}

// Of the backward pass that will read this call's merged lse, if there is one. Kernels of two back ends may round a
// huge score differently, and a merged lse cannot be found again, so one back end must serve both passes.
std::optional<Needs> needs_of_later_pass(const Problem& problem) {
  if (problem.is_backward || problem.weight_excess.data == nullptr || problem.lse_residual.data == nullptr) return {};
  Needs needs(problem);
  needs.pass = Pass::kBackward;
  needs.options = {};
  needs.key_source = KeySource::kContiguous;
  needs.key_dtype = KeyDtype::kAsQueries;
  return needs;
}

bool is_lacking(const std::optional<Needs>& needs, spanattn_backend backend, const DeviceInfo& info) {
  return needs && Candidates{backend, info, Purpose::kAny}.best_for(*needs) == nullptr;
}

}  // namespace

Route route(const Problem& problem, const DeviceInfo& info) {
  Needs needs(problem);
  const spanattn_precision lowest_precision = gains_from_eight_bits(problem) ? SPANATTN_8BIT : SPANATTN_FULL;
  const std::optional later_needs = needs_of_later_pass(problem);
  Route result;
  for (const Backend& backend : problem.call.backend == SPANATTN_AUTO
                                    ? std::span<const Backend>(kBackends)
                                    : std::span(&backend_by_id(problem.call.backend), 1)) {
    if (backend.id == SPANATTN_SM80 && leaves_to_triton(problem, info, needs)) continue;
    if (!backend.runs_on(info) || !is_allowed(backend.id, problem.call)) {
      // Of a GPU that is too old, sm80 has the most to say.
      const bool says_more = backend.id == SPANATTN_SM80 && info.device.type == SPANATTN_CUDA;
      if (result.passed_over == SPANATTN_AUTO || says_more) result.passed_over = backend.id;
      continue;
    }
    for (const spanattn_precision precision : {lowest_precision, SPANATTN_FULL}) {
      const Candidates candidates{backend.id, info, purpose_of(problem, info, backend.id, precision)};
      needs.precision = precision;
      const Kernel* kernel = candidates.best_for(needs);
      if (kernel == nullptr || is_lacking(later_needs, backend.id, info)) continue;
      take(result, *kernel, problem, info, candidates, needs);
      return result;
    }
    if (!result.is_fallback) result.passed_over = backend.id;
    result.is_fallback = true;
  }
  return result;
}

std::string reason_for(const Route& route, const Problem& problem, const DeviceInfo& info) {
  const bool is_forced = problem.call.backend != SPANATTN_AUTO;
  if (route.backend != SPANATTN_AUTO) {
    if (is_forced) return "it was asked for";
    if (route.backend != SPANATTN_PORTABLE && !route.is_fallback) return "it is the fastest on this device";
  }
  const Backend& backend = backend_by_id(route.passed_over);
  const std::string subject = join(is_forced ? "the forced backend " : "", backend.name);
  if (!backend.runs_on(info))
    return join(subject, " cannot run on ", device_name(info.device), ": ", backend.why_unusable(info));
  if (!is_allowed(backend.id, problem.call)) return join(subject, " is not among allowed_backends");
  const std::optional later_needs = needs_of_later_pass(problem);
  const Needs needs = later_needs && is_lacking(later_needs, backend.id, info) ? *later_needs : Needs(problem);
  return join(subject, " does not support ", needs.unmet_by(backend.id),
              needs.pass == Pass::kBackward ? " in the backward pass" : "");
}

}  // namespace spanattn::route

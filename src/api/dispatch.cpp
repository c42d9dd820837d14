#include "api/dispatch.hpp"

#include <array>
#include <utility>

#include "api/views.hpp"
#include "cpu/backend.hpp"
#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/backend.hpp"
#include "cuda/unusable.hpp"

namespace spanattn::api {
namespace {

constexpr Pass kAnything{.min_head_size = 0, .max_head_size = INT32_MAX, .features = ~0U};

constexpr Backend kPortable{.id = SPANATTN_PORTABLE,
                            .name = "portable",
                            .dtypes = ~0U,
                            .why_unusable = [](spanattn_device) { return std::string(); },
                            .forward = kAnything,
                            .backward = kAnything};

#ifdef SPANATTN_WITH_CUDA
using sm80::kSm80;
using sm90::kSm90;
#else
std::string why_not_built(spanattn_device /*device*/) { return cuda::without_kernels(); }
constexpr Backend kSm90{.id = SPANATTN_SM90, .name = "sm90", .why_unusable = why_not_built};
constexpr Backend kSm80{.id = SPANATTN_SM80, .name = "sm80", .why_unusable = why_not_built};
#endif

// In order of preference; the last serves everything.
constexpr std::array kBackends{kSm90, kSm80, cpu::kCpu, kPortable};

constexpr std::array kFeatureNames{
    std::pair{kBias, "bias"},
    std::pair{kSoftcap, "softcap"},
    std::pair{kAlibi, "alibi_slopes"},
    std::pair{kSinks, "sinks"},
    std::pair{kDropout, "dropout"},
    std::pair{kDenseMask, "a dense mask"},
    std::pair{kLongExpression, "a mask that combines more than 15 others, or 4 dense ones"},
    std::pair{kHugeOutput, "2^30 tiles"},
    std::pair{kDeterministic, "deterministic=True"},
    std::pair{kNoQueryHeads, "a q without heads"},
    std::pair{kOrderedBiasGradient, "deterministic=True with the gradient of a broadcast bias or mask"},
    std::pair{kMerging, "merging into a partial result"},
    std::pair{kPart, "a part of a larger problem"},
    std::pair{kPages, "paged keys"},
};

// Empty if the back end has all that the call asks for.
std::string what_it_lacks(const Backend& backend, const CheckedCall& call) {
  const Problem& problem = call.problem;
  const Pass& pass = backend.pass_for(problem);
  if ((backend.dtypes >> problem.q.dtype & 1) == 0) return dtype_name(problem.q.dtype);
  for (const int size : {problem.q.size, problem.v.size}) {
    if (size < pass.min_head_size || size > pass.max_head_size) return join("head size ", size);
  }
  std::string lacking;
  for (const auto& [feature, name] : kFeatureNames) {
    if ((call.features & ~pass.features & feature) != 0) lacking += join(lacking.empty() ? "" : " or ", name);
  }
  return lacking;
}

}  // namespace

const Backend& backend_by_id(int id) {
  const auto* found = std::ranges::find(kBackends, id, &Backend::id);
  if (found == kBackends.end()) bad_value("backend is ", id, "; it must be a spanattn_backend");
  return *found;
}

Choice choose_backend(const CheckedCall& call) {
  const bool is_forced = call.given.backend != SPANATTN_AUTO;
  const auto candidates = is_forced ? std::span(&backend_by_id(call.given.backend), 1) : std::span(kBackends);
  const bool is_on_gpu = call.problem.device.type == SPANATTN_CUDA;
  Choice choice;
  for (const Backend& backend : candidates) {
    if (const std::string why = backend.why_unusable(call.problem.device); !why.empty()) {
      // Of a GPU that is too old, sm80 has the most to say.
      const bool says_more = backend.id == SPANATTN_SM80 && is_on_gpu;
      if (!choice.reason.empty() && !says_more) continue;
      choice.reason = join(backend.name, " cannot run on ", device_name(call.problem.device), ": ", why);
    } else if (const std::string lacking = what_it_lacks(backend, call); !lacking.empty()) {
      if (choice.is_fallback) continue;
      choice.reason =
          join(backend.name, " does not support ", lacking, call.problem.is_backward ? " in the backward pass" : "");
      choice.is_fallback = true;
    } else {
      choice.backend = &backend;
      if (is_forced) {
        choice.reason = "it was asked for";
      } else if (backend.id == SPANATTN_PORTABLE) {
        choice.is_fallback = choice.is_fallback || is_on_gpu;  // also where no native one is usable
      } else if (!choice.is_fallback) {
        choice.reason = "it is the fastest on this device";
      }
      return choice;
    }
  }
  throw Failure(SPANATTN_UNSUPPORTED, "the forced backend " + choice.reason);
}

}  // namespace spanattn::api

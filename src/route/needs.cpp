#include "route/needs.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "core/dtypes.hpp"
#include "route/table.hpp"

namespace spanattn::route {
namespace {

using enum Feature;

constexpr std::array kFeatureNames{
    std::pair{kPattern, "a mask of spans, blocks or single cells"},
    std::pair{kAdditiveMask, "an additive mask"},
    std::pair{kLongExpression, "a mask that combines more than 15 others, or 4 dense ones"},
    std::pair{kHugeOutput, "2^30 tiles"},
    std::pair{kNoQueryHeads, "a q without heads"},
    std::pair{kAddendGradient, "the gradient of a bias or mask"},
    std::pair{kOrderedAddendGradient, "deterministic=True with the gradient of a broadcast bias or mask"},
    std::pair{kPart, "a part of a larger problem"},
};

// As kernels with mixed rows may.
bool has_short_tiles(const Problem& problem) {
  constexpr int kLargestOrdinaryHead = 256;
  return problem.listing || problem.k.dtype != problem.q.dtype || problem.call.cache_layout != SPANATTN_PLAIN ||
         std::max(problem.q.size, problem.v.size) > kLargestOrdinaryHead;
}

// Tickets are ints. Other tiles have at least 64 queries, but for the last of each of a sequence's two segments.
bool has_huge_output(const Problem& problem) {
  const plan::Batch& batch = problem.geometry.batch;
  const int64_t tiles = int64_t{batch.rows} * batch.queries / (has_short_tiles(problem) ? 1 : 64) +
                        int64_t{2} * batch.rows * batch.sequences_a_row() + 2;
  return tiles * problem.q.heads > INT32_MAX / 2;
}

Features features_of(const Problem& problem) {
  const ScoreOptions& options = problem.options;
  Features features;
  for (const Addend& addend : std::span(options.addends).first(options.addend_count)) {
    features.add(kAdditiveMask, addend.is_mask);
    features.add(kAddendGradient, addend.gradient.data != nullptr);
  }
  features.add(kPattern, !problem.geometry.pattern.empty());
  features.add(kLongExpression, !problem.geometry.is_exact);
  features.add(kHugeOutput, has_huge_output(problem));
  features.add(kNoQueryHeads, problem.q.heads < problem.k.heads);
  features.add(kOrderedAddendGradient, problem.is_deterministic() && problem.sums_addend_gradient);
  features.add(kPart, problem.is_part);
  return features;
}

}  // namespace

Needs::Needs(const Problem& problem)
    : pass(problem.is_backward ? Pass::kBackward : Pass::kForward),
      dtype(problem.q.dtype),
      head_size(problem.q.size),
      value_size(problem.v.size),
      features(features_of(problem)),
      options(problem.options_in_use),
      key_source(problem.listing ? KeySource::kListed
                 : problem.pages ? KeySource::kPaged
                                 : KeySource::kContiguous),
      key_dtype(problem.k.dtype == SPANATTN_FLOAT8_E4M3FN ? KeyDtype::kE4m3 : KeyDtype::kAsQueries),
      values_are_in_keys(problem.values_are_in_keys()) {}

bool Needs::are_met_by(const Kernel& kernel) const {
  return kernel.pass == pass && kernel.precision == precision && kernel.dtypes.has(dtype) &&
         kernel.least_head_size <= std::min(head_size, value_size) && kernel.head_size >= head_size &&
         kernel.value_size >= value_size && kernel.features.has_all(features) && kernel.key_sources.has(key_source) &&
         head_size % kernel.head_size_unit == 0 && value_size % kernel.head_size_unit == 0 &&
         kernel.key_dtypes.has(key_dtype) && (values_are_in_keys || !kernel.takes_values_from_keys) &&
         kernel.options.has_all(options);
}

std::string Needs::unmet_by(spanattn_backend backend) const {
  const auto none = [&](const auto& has) {
    return std::ranges::none_of(kernels_for(pass), [&](const Kernel& kernel) {
      return kernel.backends.has(backend) && kernel.key_sources.has(key_source) && has(kernel);
    });
  };
  const auto none_holds = [&](int size, int Kernel::* largest) {
    return none([&](const Kernel& kernel) { return kernel.least_head_size <= size && size <= kernel.*largest; });
  };
  const char* source = key_source == KeySource::kListed ? " with indices" : "";
  if (key_source == KeySource::kListed && none([](const Kernel&) { return true; })) return "masks.indices";
  if (none([&](const Kernel& kernel) { return kernel.dtypes.has(dtype); })) return dtype_name(dtype);
  if (none_holds(head_size, &Kernel::head_size)) return join("head size ", head_size, source);
  if (none_holds(value_size, &Kernel::value_size)) return join("head size ", value_size, source);
  std::string lacking;
  const auto add = [&](std::string_view name) { lacking += join(lacking.empty() ? "" : " or ", name); };
  for (const std::string_view option : options) {
    if (none([&](const Kernel& kernel) { return kernel.options.has(option); })) add(option);
  }
  for (const auto& entry : kFeatureNames) {
    if (features.has(entry.first) && none([&](const Kernel& kernel) { return kernel.features.has(entry.first); }))
      add(entry.second);
  }
  if (!lacking.empty()) return lacking + source;
  return join("these options together at head size ", head_size, key_dtype == KeyDtype::kE4m3 ? " in float8" : "");
}

}  // namespace spanattn::route

// What a back end declares of itself. One dispatcher holds each call against it.
#pragma once

#include <string>

#include "core/problem.hpp"
#include "plan/plan.hpp"

namespace spanattn {

// What a call can ask for that a back end may lack. Bits of a set.
enum Feature : uint16_t {
  kBias = 1 << 0,
  kSoftcap = 1 << 1,
  kAlibi = 1 << 2,
  kSinks = 1 << 3,
  kDropout = 1 << 4,
  kDenseMask = 1 << 5,
  kLongExpression = 1 << 6,
  kHugeOutput = 1 << 7,
  kDeterministic = 1 << 8,
  kNoQueryHeads = 1 << 9,
  kOrderedBiasGradient = 1 << 10,  // a deterministic sum over the axes that an addend is shared over
  kMerging = 1 << 11,              // Problem::merges
  kPart = 1 << 12,                 // a call that is a part of a larger problem
  kPages = 1 << 13,
};

inline constexpr unsigned kEveryOption = kBias | kSoftcap | kAlibi | kSinks | kDropout | kDenseMask | kDeterministic;

// What a back end needs from the caller to run a problem.
struct Requirements {
  plan::TileShape tile;
  size_t workspace_bytes = 0;
  bool takes_plan = true;  // otherwise it plans for itself
};

// What a back end can do in one pass.
struct Pass {
  int min_head_size;
  int max_head_size;
  unsigned features;
  // Null for a back end that runs outside the library.
  Requirements (*requirements)(const Problem& problem) = nullptr;
  void (*run)(const Problem& problem, const plan::Plan& plan, void* workspace) = nullptr;
};

struct Backend {
  spanattn_backend id;
  const char* name;
  unsigned dtypes;  // bit n is spanattn_dtype n
  // Empty if it can run on the device.
  std::string (*why_unusable)(spanattn_device device);
  void (*plan)(const Problem& problem, const plan::Plan& plan) = nullptr;
  Pass forward;
  Pass backward;

  [[nodiscard]] const Pass& pass_for(const Problem& problem) const { return problem.is_backward ? backward : forward; }
};

}  // namespace spanattn

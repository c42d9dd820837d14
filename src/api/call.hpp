// Validating a call, once for every back end.
#pragma once

#include <spanattn/spanattn.h>

#include "core/problem.hpp"

namespace spanattn::api {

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
};

struct CheckedCall {
  spanattn_call given;
  Problem problem;  // if the call has no `out` yet, a contiguous one without data stands in
  unsigned features = 0;
};

CheckedCall check_call(const spanattn_call* call);

// `memory` must be aligned and hold `needed` bytes.
void check_buffer(const char* name, const void* memory, size_t bytes, size_t needed);

}  // namespace spanattn::api

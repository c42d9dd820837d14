// Validating a call, once for every back end.
#pragma once

#include <spanattn/spanattn.h>

#include "core/problem.hpp"

namespace spanattn::api {

// If the call has no `out` yet, a contiguous one without data stands in.
Problem check_call(const spanattn_call* call);

// `memory` must be aligned and hold `needed` bytes.
void check_buffer(const char* name, const void* memory, size_t bytes, size_t needed, spanattn_device device);

}  // namespace spanattn::api

// Validating how k and v hold their keys and values.
#pragma once

#include "core/problem.hpp"

namespace spanattn::api {

// The problem's call, q, k and v are set.
void check_stored_keys(const Problem& problem);

}  // namespace spanattn::api

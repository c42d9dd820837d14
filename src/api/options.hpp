// Validating a call's options, and their gradients.
#pragma once

#include "api/mask.hpp"
#include "core/problem.hpp"

namespace spanattn::api {

// Each fills in its part of the problem, whose q, k and geometry are set.
void check_options(const spanattn_call& call, const CheckedMask& mask, Problem& problem);
void check_option_gradients(const spanattn_call& call, const spanattn_gradients& gradients, const CheckedMask& mask,
                            Problem& problem);

}  // namespace spanattn::api

// The options of spanattn_call, and what makes each valid.
#pragma once

#include "api/mask.hpp"
#include "core/problem.hpp"

namespace spanattn::api {

// Validates them all, and returns those that a kernel must claim. The problem's call, q, k and device are set.
OptionNames check_option_table(const Problem& problem, const CheckedMask& mask);

OptionNames all_options();

}  // namespace spanattn::api

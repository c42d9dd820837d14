#pragma once

#include "core/device.hpp"
#include "core/kernel.hpp"
#include "core/problem.hpp"

namespace spanattn::route {

// Which of a back end's kernels would be the fastest for the problem, where several serve it.
Purpose purpose_of(const Problem& problem, const DeviceInfo& info, spanattn_backend backend);

}  // namespace spanattn::route

#pragma once

#include "core/device.hpp"
#include "core/kernel.hpp"
#include "core/problem.hpp"

namespace spanattn::route {

// Which of a back end's kernels would be the fastest for the problem, where several serve it.
Purpose purpose_of(const Problem& problem, const DeviceInfo& info, spanattn_backend backend,
                   spanattn_precision precision);

// Whether 8-bit products would save more than quantising costs. A call that names its back end is taken at its word.
bool gains_from_eight_bits(const Problem& problem);

// On datacentre Blackwell only Triton uses the newest matrix instructions, but only sm80 has kernels that decode.
bool triton_beats_sm80(const Problem& problem, const DeviceInfo& info);

}  // namespace spanattn::route

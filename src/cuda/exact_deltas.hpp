#pragma once

#include "cuda/params.hpp"

namespace spanattn::cuda {

// After prepare_rows(), replaces the deltas of the sequences that ExactDeltas serves. The device must be current.
void write_exact_deltas(const Problem& problem, const plan::Plan& plan, const BackwardParams& params);

}  // namespace spanattn::cuda

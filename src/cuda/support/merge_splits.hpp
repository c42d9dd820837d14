// The kernel that follows one whose rows were cut into pieces, and writes their results.
#pragma once

#include "cuda/kernels/params.hpp"

namespace spanattn::cuda {

// The parameters are those of the kernel before. The device must be current.
void merge_last_wave(const ForwardParams& params, const Problem& problem);
void merge_last_wave(const BackwardParams& params, const Problem& problem);
void merge_decoded(const MixedParams& params, const Problem& problem);

}  // namespace spanattn::cuda

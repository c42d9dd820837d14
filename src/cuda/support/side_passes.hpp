// The passes of backward_rows.hpp on a few multiprocessors, for the sequences that have tickets.
#pragma once

#include "cuda/kernels/params.hpp"

namespace spanattn::cuda {

// After the jobs have been listed. The main kernel, of so many blocks, must be all that is launched between the two.
void prepare_beside(const Problem& problem, const BackwardParams& params, int main_blocks);
void finish_beside(const Problem& problem, const BackwardParams& params);

}  // namespace spanattn::cuda

#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/quantised.hpp"

namespace spanattn::cuda {

// Reads k and v twice, and only inside sequences. They are those of the route::ForwardWorkspace, with head sizes that
// are multiples of 8. The device must be current.
void quantise(const Problem& problem, const plan::Plan& plan, const TokenTensor& k, const TokenTensor& v,
              const QuantisedKeys& quantised);

}  // namespace spanattn::cuda

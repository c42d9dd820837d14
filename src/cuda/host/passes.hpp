// The host's side of each pass, for any architecture: all that goes on before and after the attention kernel.
#pragma once

#include "route/route.hpp"

namespace spanattn::cuda {

void forward(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory);
void quantise_ahead(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory);
void backward(const Problem& problem, const route::Route& route, const plan::Plan& plan, void* memory);

}  // namespace spanattn::cuda

// The host's side of each pass, for any architecture: all that goes on before and after the attention kernel.
#pragma once

#include "core/backend.hpp"
#include "cuda/launch.hpp"
#include "cuda/params.hpp"

namespace spanattn::cuda {

// Adds to the parameters what an architecture's kernels need, and runs them.
template <class Params>
using Launcher = void (*)(const Launches& launches, const plan::Plan& plan, const Params& params);

Requirements forward_requirements(const Problem& problem, KernelChoice choice);
void forward(const Problem& problem, const plan::Plan& plan, void* workspace, KernelChoice choice,
             Launcher<ForwardParams> launch);

Requirements backward_requirements(const Problem& problem, KernelChoice choice);
void backward(const Problem& problem, const plan::Plan& plan, void* workspace, KernelChoice choice,
              Launcher<BackwardParams> launch);

}  // namespace spanattn::cuda

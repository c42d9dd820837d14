// Compiled once for each level, with the macros and flags that cmake/Cpu.cmake gives it.
#include "cpu/simd/backward.hpp"
#include "cpu/simd/forward.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

extern const Kernels kKernels{
    .new_forward = [](const Problem& problem) -> ForwardKernel* { return new Forward(problem); },
    .new_backward = [](const Problem& problem, const QuerySums& sums) -> BackwardKernel* {
      return new Backward(problem, sums);
    }};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

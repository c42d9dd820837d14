// Compiled once for each level, with the macros and flags that cmake/Cpu.cmake gives it.
#include "cpu/simd/backward.hpp"
#include "cpu/simd/forward.hpp"
#include "cpu/simd/listed.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

extern const Kernels kKernels{
    .new_forward = [](const Problem& problem) -> ForwardKernel* { return new Forward(problem); },
    .new_backward = [](const Problem& problem, const QuerySums& sums) -> BackwardKernel* {
      return new Backward(problem, sums);
    },
    .new_listed = [](const Problem& problem, const QuerySums& sums) -> ListedKernel* {
      return new Listed(problem, sums);
    }};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

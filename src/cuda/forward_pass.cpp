#include "cuda/aligned.hpp"
#include "cuda/passes.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

// The tensors that the kernel works on, which are the caller's or copies in the workspace, and its launches.
struct Setup {
  Setup(const Problem& problem, KernelChoice choice, void* memory)
      : workspace(memory),
        launches(problem, forward_variants(problem.options), choice, workspace),
        // The kernel takes a positive scale. Its sign, or its being zero, goes into a copy of q, where it is exact.
        q(problem.scale.sign == 1 ? readable(problem.q, workspace) : readable_copy(problem.q, workspace)),
        k(readable(problem.k, workspace)),
        v(readable(problem.v, workspace)),
        out(writable(problem.out, workspace)) {}

  Arena workspace;
  Launches launches;
  TokenTensor q, k, v, out;
};

}  // namespace

Requirements forward_requirements(const Problem& problem, KernelChoice choice) {
  const Setup setup(problem, choice, nullptr);
  return {setup.launches.kernel().tile, setup.workspace.used()};
}

void forward(const Problem& problem, const plan::Plan& plan, void* workspace, KernelChoice choice,
             Launcher<ForwardParams> launch) {
  if (problem.q.vectors() == 0) return;
  const DeviceScope scope(problem.device.index);
  const Setup setup(problem, choice, workspace);
  copy_unless_same(problem.q, setup.q, problem.stream, problem.scale.sign);
  copy_unless_same(problem.k, setup.k, problem.stream);
  copy_unless_same(problem.v, setup.v, problem.stream);
  if (problem.merges) copy_unless_same(problem.out, setup.out, problem.stream);
  launch(setup.launches, plan,
         {.q = setup.q,
          .k = setup.k,
          .v = setup.v,
          .out = setup.out,
          .lse = problem.lse,
          .lse_parts = problem.lse_parts,
          .merges = problem.merges});
  copy_unless_same(setup.out, problem.out, problem.stream);
}

}  // namespace spanattn::cuda

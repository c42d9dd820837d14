// The backward pass's host side: row statistics, the kernel, then dq from its sums.
#include <algorithm>
#include <array>

#include "cuda/aligned.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/backend.hpp"
#include "cuda/sm90/backward/params.hpp"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace spanattn::sm90 {
namespace {

const BackwardKernel& choose_kernel(const Problem& problem) {
  // Narrowest first.
  static const std::initializer_list<BackwardKernel> kernels{
#include "sm90_backward_kernels.inc"
  };
  for (const BackwardKernel& kernel : kernels) {
    if (kernel.image.dtype == problem.q.dtype && kernel.config.head_size >= std::max(problem.q.size, problem.v.size))
      return kernel;
  }
  kernel_was_filtered_out();
}

// The tensors that the kernels work on, which are the caller's or copies in the workspace, and the launch.
struct Setup {
  Setup(const Problem& problem, void* memory)
      : kernel(choose_kernel(problem)),
        workspace(memory),
        q(cuda::readable(problem.q, workspace)),
        k(cuda::readable(problem.k, workspace)),
        v(cuda::readable(problem.v, workspace)),
        out(cuda::readable(problem.out, workspace)),
        dout(cuda::readable(problem.dout, workspace)),
        dq(cuda::writable(problem.dq, workspace)),
        dk(cuda::writable(problem.dk, workspace)),
        dv(cuda::writable(problem.dv, workspace)),
        rows(problem.q, kernel.config.head_size, workspace),
        launch(problem, kernel.image, BackwardConfig::tile(),
               std::max(problem.q.heads / std::max(problem.k.heads, 1), 1), workspace) {}

  const BackwardKernel& kernel;
  Arena workspace;
  TokenTensor q, k, v, out, dout, dq, dk, dv;
  cuda::QueryRows rows;
  Launch launch;
};

BackwardParams make_params(const Problem& problem, const plan::Plan& plan, const Setup& setup) {
  BackwardParams params{.dk = setup.dk,
                        .dv = setup.dv,
                        .rows = setup.rows,
                        .scale = problem.scale,
                        .schedule = setup.launch.schedule(plan)};
  params.k_map = make_clipping_map(setup.k, BackwardConfig::kBlockKeys);
  params.v_map = make_clipping_map(setup.v, BackwardConfig::kBlockKeys);
  if (problem.q.tokens > 0) {
    params.q_map = make_clipping_map(setup.q, BackwardConfig::kTileQueries);
    params.dout_map = make_clipping_map(setup.dout, BackwardConfig::kTileQueries);
  }
  return params;
}

}  // namespace

Requirements backward_requirements(const Problem& problem) {
  return {BackwardConfig::tile(), Setup(problem, nullptr).workspace.used()};
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  const cuda::DeviceScope scope(problem.device.index);
  const Setup setup(problem, workspace);
  cuda::copy_unless_same(problem.q, setup.q, problem.stream);
  cuda::copy_unless_same(problem.k, setup.k, problem.stream);
  cuda::copy_unless_same(problem.v, setup.v, problem.stream);
  cuda::copy_unless_same(problem.out, setup.out, problem.stream);
  cuda::copy_unless_same(problem.dout, setup.dout, problem.stream);

  cuda::prepare_rows(problem, setup.out, setup.dout, setup.rows);
  if (problem.k.vectors() > 0) {
    BackwardParams params = make_params(problem, plan, setup);
    setup.launch.run(&params);
  }
  cuda::finish_dq(problem, setup.rows, setup.dq);

  cuda::copy_unless_same(setup.dq, problem.dq, problem.stream);
  cuda::copy_unless_same(setup.dk, problem.dk, problem.stream);
  cuda::copy_unless_same(setup.dv, problem.dv, problem.stream);
}

}  // namespace spanattn::sm90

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

const BackwardKernel& choose_kernel(const Problem& problem, bool is_general) {
  // Narrowest first.
  static const std::initializer_list<BackwardKernel> kernels{
#include "sm90_backward_kernels.inc"
  };
  for (const BackwardKernel& kernel : kernels) {
    if (kernel.image.dtype == problem.q.dtype && kernel.config.is_general == is_general &&
        kernel.config.head_size >= problem.q.size && kernel.config.value_size >= problem.v.size) {
      return kernel;
    }
  }
  kernel_was_filtered_out();
}

// The tensors that the kernels work on, which are the caller's or copies in the workspace, and the launches.
struct Setup {
  Setup(const Problem& problem, void* memory)
      : workspace(memory),
        launches(problem, backward_variants(problem.options), choose_kernel, workspace),
        q(cuda::readable(problem.q, workspace)),
        k(cuda::readable(problem.k, workspace)),
        v(cuda::readable(problem.v, workspace)),
        out(cuda::readable(problem.out, workspace)),
        dout(cuda::readable(problem.dout, workspace)),
        dq(cuda::writable(problem.dq, workspace)),
        dk(cuda::writable(problem.dk, workspace)),
        dv(cuda::writable(problem.dv, workspace)),
        rows(problem.q, launches.config().head_size, workspace),
        mark_count(problem.is_deterministic ? launches.plan_rows() * problem.q.heads * kDqMarksPerJob : 0),
        dq_marks(mark_count > 0 ? workspace.take<int>(mark_count) : nullptr) {}

  Arena workspace;
  Launches<BackwardKernel> launches;
  TokenTensor q, k, v, out, dout, dq, dk, dv;
  cuda::QueryRows rows;
  int64_t mark_count;
  int* dq_marks;
};

BackwardParams make_params(const Problem& problem, const Setup& setup) {
  const BackwardConfig& config = setup.launches.config();
  BackwardParams params{.dk = setup.dk,
                        .dv = setup.dv,
                        .rows = setup.rows,
                        .dq_marks = setup.dq_marks,
                        .dk_scale = problem.scale.with_sign(),
                        .accumulates = problem.accumulates};
  params.k_map = make_clipping_map(setup.k, config.block_keys());
  params.v_map = make_clipping_map(setup.v, config.block_keys());
  if (problem.q.tokens > 0) {
    params.q_map = make_clipping_map(setup.q, config.tile_queries);
    params.dout_map = make_clipping_map(setup.dout, config.tile_queries);
  }
  return params;
}

// A saved peak is a raw product with the scale's sign, or a score if the forward kernel changed its scores. The
// backward kernel wants it as it has its own.
cuda::PeakFactor peak_factor(const Problem& problem, const plan::Plan& plan, const Setup& setup) {
  if (!cuda::ScoreChanges(problem).is_needed) return {problem.scale.sign};
  if (forward_variants(problem.options) != Variants::kEither) return {1};
  return {setup.launches.has_lean() ? problem.scale.sign : problem.scale.natural, plan.masks_add};
}

void clear_sums(const Problem& problem, const Setup& setup) {
  cuda::clear(setup.dq_marks, setup.mark_count, problem.stream);
  if (problem.accumulates) {
    cuda::copy_unless_same(problem.dq, setup.dq, problem.stream);
    cuda::copy_unless_same(problem.dk, setup.dk, problem.stream);
    cuda::copy_unless_same(problem.dv, setup.dv, problem.stream);
    return;
  }
  for (const Addend& addend : problem.options.addends)
    cuda::clear(static_cast<float*>(addend.gradient.data), addend.gradient_size, problem.stream);
}

}  // namespace

Requirements backward_requirements(const Problem& problem) {
  const Setup setup(problem, nullptr);
  return {setup.launches.config().tile(), setup.workspace.used()};
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  const cuda::DeviceScope scope(problem.device.index);
  const Setup setup(problem, workspace);
  cuda::copy_unless_same(problem.q, setup.q, problem.stream);
  cuda::copy_unless_same(problem.k, setup.k, problem.stream);
  cuda::copy_unless_same(problem.v, setup.v, problem.stream);
  cuda::copy_unless_same(problem.out, setup.out, problem.stream);
  cuda::copy_unless_same(problem.dout, setup.dout, problem.stream);
  clear_sums(problem, setup);

  cuda::prepare_rows(problem, setup.out, setup.dout, peak_factor(problem, plan, setup), setup.rows);
  if (problem.k.vectors() > 0) setup.launches.run(plan, make_params(problem, setup));
  cuda::finish_dq(problem, setup.rows, setup.dq);
  cuda::write_dsinks(problem, setup.rows);

  cuda::copy_unless_same(setup.dq, problem.dq, problem.stream);
  cuda::copy_unless_same(setup.dk, problem.dk, problem.stream);
  cuda::copy_unless_same(setup.dv, problem.dv, problem.stream);
}

}  // namespace spanattn::sm90

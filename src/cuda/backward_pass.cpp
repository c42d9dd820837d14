#include "cuda/aligned.hpp"
#include "cuda/passes.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

// The tensors that the kernels work on, which are the caller's or copies in the workspace, and the launches.
struct Setup {
  Setup(const Problem& problem, KernelChoice choice, void* memory)
      : workspace(memory),
        launches(problem, backward_variants(problem.options), choice, workspace),
        q(readable(problem.q, workspace)),
        k(readable(problem.k, workspace)),
        v(readable(problem.v, workspace)),
        out(readable(problem.out, workspace)),
        out_residual(readable(problem.out_residual, workspace)),
        dout(readable(problem.dout, workspace)),
        dq(writable(problem.dq, workspace)),
        dk(writable(problem.dk, workspace)),
        dv(writable(problem.dv, workspace)),
        rows(problem.q, launches.kernel().head_size, launches.kernel().dq_layout, workspace),
        mark_count(problem.is_deterministic
                       ? launches.sharing().plan_rows() * problem.q.heads * launches.kernel().dq_marks
                       : 0),
        dq_marks(mark_count > 0 ? workspace.take<int>(mark_count) : nullptr) {}

  Arena workspace;
  Launches launches;
  TokenTensor q, k, v, out, out_residual, dout, dq, dk, dv;
  QueryRows rows;
  int64_t mark_count;
  int* dq_marks;
};

// A saved peak is a raw product with the scale's sign, or a score if the forward kernel changed its scores. The
// backward kernel wants it as it has its own.
PeakFactor peak_factor(const Problem& problem, const plan::Plan& plan, const Setup& setup) {
  const PeakFactor lean{problem.scale.sign, problem.scale.with_sign()};
  if (!ScoreChanges(problem).is_needed) return lean;
  if (forward_variants(problem.options) != Variants::kEither) return {1, 1};
  PeakFactor either = setup.launches.has_lean() ? lean : PeakFactor{problem.scale.natural, 1};
  either.unless = plan.masks_add;
  return either;
}

void clear_sums(const Problem& problem, const Setup& setup) {
  clear(setup.dq_marks, setup.mark_count, problem.stream);
  if (problem.accumulates) {
    copy_unless_same(problem.dq, setup.dq, problem.stream);
    copy_unless_same(problem.dk, setup.dk, problem.stream);
    copy_unless_same(problem.dv, setup.dv, problem.stream);
    return;
  }
  for (const Addend& addend : problem.options.addends)
    clear(static_cast<float*>(addend.gradient.data), addend.gradient_size, problem.stream);
}

}  // namespace

Requirements backward_requirements(const Problem& problem, KernelChoice choice) {
  const Setup setup(problem, choice, nullptr);
  return {setup.launches.sharing().tile(), setup.workspace.used()};
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace, KernelChoice choice,
              Launcher<BackwardParams> launch) {
  const DeviceScope scope(problem.device.index);
  const Setup setup(problem, choice, workspace);
  copy_unless_same(problem.q, setup.q, problem.stream);
  copy_unless_same(problem.k, setup.k, problem.stream);
  copy_unless_same(problem.v, setup.v, problem.stream);
  copy_unless_same(problem.out, setup.out, problem.stream);
  copy_unless_same(problem.out_residual, setup.out_residual, problem.stream);
  copy_unless_same(problem.dout, setup.dout, problem.stream);
  clear_sums(problem, setup);

  prepare_rows(problem, setup.out, setup.out_residual, setup.dout, peak_factor(problem, plan, setup), setup.rows);
  if (problem.k.vectors() > 0) {
    const BackwardParams params{.q = setup.q,
                                .k = setup.k,
                                .v = setup.v,
                                .dout = setup.dout,
                                .dk = setup.dk,
                                .dv = setup.dv,
                                .rows = setup.rows,
                                .dq_marks = setup.dq_marks,
                                .dk_scale = problem.scale.with_sign(),
                                .accumulates = problem.accumulates};
    launch(setup.launches, plan, params);
  }
  finish_dq(problem, setup.rows, setup.dq);
  write_dsinks(problem, setup.rows);

  copy_unless_same(setup.dq, problem.dq, problem.stream);
  copy_unless_same(setup.dk, problem.dk, problem.stream);
  copy_unless_same(setup.dv, problem.dv, problem.stream);
}

}  // namespace spanattn::cuda

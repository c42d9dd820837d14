#include <optional>

#include "cuda/aligned.hpp"
#include "cuda/decode_launch.hpp"
#include "cuda/passes.hpp"
#include "cuda/planner.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

// The tensors that the kernels work on, which are the caller's or copies in the workspace, and their launches.
struct Setup {
  Setup(const Problem& problem, KernelChoice choice, void* memory)
      : workspace(memory),
        // The kernels take a positive scale. Its sign, or its being zero, goes into a copy of q, where it is exact.
        q(problem.scale.sign == 1 ? readable(problem.q, workspace) : readable_copy(problem.q, workspace)),
        k(readable(problem.k, workspace)),
        v(readable(problem.v, workspace)),
        out(writable(problem.out, workspace)),
        out_residual(writable(problem.out_residual, workspace)),
        decode(problem, workspace) {
    if (!decode.is_wanted() || !decode.serves_all())
      launches.emplace(problem, forward_variants(problem.options), choice, workspace);
    tile = launches ? launches->sharing().tile() : decode.tile();
    if (!decode.is_wanted()) return;
    // Which sequences are decoded depends on the heads, so the caller's plan cannot serve.
    const size_t bytes = problem.geometry.batch.q_bounds ? plan::Plan(problem.geometry, tile, nullptr).bytes : 0;
    own_plan = plan::Plan(problem.geometry, tile, workspace.take<std::byte>(static_cast<int64_t>(bytes)));
    own_plan.decoded_queries = decode.most_queries();
  }

  Arena workspace;
  TokenTensor q, k, v, out, out_residual;
  DecodeLaunch decode;
  std::optional<Launches> launches;
  plan::TileShape tile;
  plan::Plan own_plan;
};

}  // namespace

Requirements forward_requirements(const Problem& problem, KernelChoice choice) {
  const Setup setup(problem, choice, nullptr);
  const bool decodes = setup.decode.is_wanted();
  return {decodes ? setup.decode.tile() : setup.tile, setup.workspace.used(), /*takes_plan=*/!decodes};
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
  const ForwardParams params{.q = setup.q,
                             .k = setup.k,
                             .v = setup.v,
                             .out = setup.out,
                             .lse = problem.lse,
                             .lse_parts = problem.lse_parts,
                             .out_residual = setup.out_residual,
                             .weight_excess = problem.weight_excess,
                             .lse_residual = problem.lse_residual,
                             .merges = problem.merges,
                             .pages = problem.pages};
  if (setup.decode.is_wanted()) {
    if (problem.geometry.batch.q_bounds) plan_on_device(problem, setup.own_plan);
    setup.decode.run(setup.own_plan, params);
  }
  if (setup.launches) launch(*setup.launches, setup.decode.is_wanted() ? setup.own_plan : plan, params);
  copy_unless_same(setup.out, problem.out, problem.stream);
  copy_unless_same(setup.out_residual, problem.out_residual, problem.stream);
}

}  // namespace spanattn::cuda

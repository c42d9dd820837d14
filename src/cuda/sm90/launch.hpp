// Launching a persistent kernel, in either pass.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problem.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/sm90/schedule.hpp"
#include "cuda/sm90/variants.hpp"
#include "plan/arena.hpp"

namespace spanattn::sm90 {

// How a call's work is dealt to kernels of one tile shape and cluster size. A ticket is one row of the plan, for one
// query head forward, and backward for all that share a key head.
class Grid {
 public:
  Grid(const Problem& problem, plan::TileShape tile, int cluster_blocks, Arena& workspace);

  [[nodiscard]] int64_t plan_rows() const { return plan_rows_; }
  [[nodiscard]] Schedule schedule(const plan::Plan& plan) const;

  // The device must be current for these. `params` is the kernel's one argument.
  void reset() const;
  void launch(const KernelImage& kernel, void* params) const;

 private:
  [[nodiscard]] bool keeps_order() const { return problem_.is_backward && problem_.is_deterministic; }

  const Problem& problem_;
  int heads_per_ticket_;
  int64_t plan_rows_;
  int clusters_;
  int* taken_tickets_ = nullptr;
};

// A call's lean kernel, its general one, or both where they can share a plan.
template <class Kernel>
class Launches {
 public:
  using Choose = const Kernel& (*)(const Problem& problem, bool is_general);

  Launches(const Problem& problem, Variants variants, Choose choose, Arena& workspace)
      : problem_(problem),
        general_(variants == Variants::kLean ? nullptr : &choose(problem, true)),
        lean_(variants == Variants::kGeneral ? nullptr : unless_other_tile(choose(problem, false))),
        grid_(problem, config().tile(), first().image.blocks, workspace) {}

  [[nodiscard]] const auto& config() const { return first().config; }
  [[nodiscard]] bool has_lean() const { return lean_ != nullptr; }
  [[nodiscard]] int64_t plan_rows() const { return grid_.plan_rows(); }

  template <class Params>
  void run(const plan::Plan& plan, Params params) const {
    grid_.reset();
    params.schedule = grid_.schedule(plan);
    if (lean_ != nullptr) {
      params.scale = problem_.scale;
      params.schedule.runs = general_ == nullptr ? Runs::kAlways : Runs::kUnlessMasksAdd;
      grid_.launch(lean_->image, &params);
    }
    if (general_ != nullptr) {
      params.changes = cuda::ScoreChanges(problem_);
      params.scale = params.changes.scale_after(problem_.scale);
      params.schedule.runs = lean_ == nullptr ? Runs::kAlways : Runs::kIfMasksAdd;
      grid_.launch(general_->image, &params);
    }
  }

 private:
  [[nodiscard]] const Kernel& first() const { return lean_ != nullptr ? *lean_ : *general_; }
  [[nodiscard]] const Kernel* unless_other_tile(const Kernel& lean) const {
    return general_ == nullptr || general_->config.tile() == lean.config.tile() ? &lean : nullptr;
  }

  const Problem& problem_;
  const Kernel* general_;
  const Kernel* lean_;
  Grid grid_;
};

[[noreturn]] void kernel_was_filtered_out();

}  // namespace spanattn::sm90

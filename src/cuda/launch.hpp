// Launching a call's persistent kernels, in either pass.
#pragma once

#include "core/problem.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/kernel_image.hpp"
#include "cuda/merge_splits.hpp"
#include "cuda/variants.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// The narrowest kernel that holds the problem's heads.
const KernelImage& choose_kernel(const Problem& problem, KernelChoice choice, bool is_general);
int usable_processors(const Problem& problem);
// The device must be current. `params` is the kernel's one argument.
void launch_kernel(const KernelImage& kernel, int clusters, void* params, const Problem& problem);

// The lean kernel, the general one, or both where they can share a plan. A ticket is one row of the plan, for one query
// head forward, and backward for all that share a key head.
class Launches {
 public:
  Launches(const Problem& problem, Variants variants, KernelChoice choice, Arena& workspace);

  // Either, if there are two.
  [[nodiscard]] const KernelImage& kernel() const { return lean_ != nullptr ? *lean_ : *general_; }
  [[nodiscard]] bool has_lean() const { return lean_ != nullptr; }
  [[nodiscard]] int64_t plan_rows() const { return plan_rows_; }

  // The device must be current.
  template <class Params>
  void run(const plan::Plan& plan, Params params) const {
    reset();
    params.schedule = schedule(plan);
    if (lean_ != nullptr) {
      params.scale = problem_.scale;
      params.schedule.runs = general_ == nullptr ? Runs::kAlways : Runs::kUnlessMasksAdd;
      launch(*lean_, params);
    }
    if (general_ != nullptr) {
      params.changes = ScoreChanges(problem_);
      params.scale = params.changes.scale_after(problem_.scale);
      params.schedule.runs = lean_ == nullptr ? Runs::kAlways : Runs::kIfMasksAdd;
      launch(*general_, params);
    }
  }

 private:
  [[nodiscard]] bool keeps_order() const { return problem_.is_backward && problem_.is_deterministic; }
  [[nodiscard]] Schedule schedule(const plan::Plan& plan) const;
  [[nodiscard]] int ticket_heads() const { return problem_.q.heads / heads_per_ticket_; }
  [[nodiscard]] bool sweeps() const;
  void cut_last_wave(int64_t most_tickets, Arena& workspace);
  void reset() const;
  void launch(const KernelImage& kernel, ForwardParams& params) const;
  void launch(const KernelImage& kernel, BackwardParams& params) const;

  const Problem& problem_;
  const KernelImage* general_;
  const KernelImage* lean_;
  int heads_per_ticket_;
  int64_t plan_rows_;
  int clusters_;
  int* taken_tickets_ = nullptr;
  plan::LastWave last_wave_;
  Slots slots_;
};

}  // namespace spanattn::cuda

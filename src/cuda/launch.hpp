// Launching a call's persistent kernels, in either pass.
#pragma once

#include "core/problem.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/kernel_image.hpp"
#include "cuda/merge_splits.hpp"
#include "cuda/variants.hpp"
#include "cuda/work_sharing.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// The narrowest kernel that holds the problem's heads.
const KernelImage& choose_kernel(const Problem& problem, KernelChoice choice, bool is_general);
// The device must be current. `params` is the kernel's one argument.
void launch_kernel(const KernelImage& kernel, int clusters, void* params, const Problem& problem);

// The lean kernel, the general one, or both where they can share a plan.
class Launches {
 public:
  Launches(const Problem& problem, Variants variants, KernelChoice choice, Arena& workspace);

  // Either, if there are two.
  [[nodiscard]] const KernelImage& kernel() const { return lean_ != nullptr ? *lean_ : *general_; }
  [[nodiscard]] bool has_lean() const { return lean_ != nullptr; }
  [[nodiscard]] const WorkSharing& sharing() const { return sharing_; }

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
  [[nodiscard]] bool cuts_last_wave() const { return sharing_.last_wave().most_pieces > 1; }
  [[nodiscard]] Schedule schedule(const plan::Plan& plan) const;
  void reset() const;
  void launch(const KernelImage& kernel, ForwardParams& params) const;
  void launch(const KernelImage& kernel, BackwardParams& params) const;

  const Problem& problem_;
  const KernelImage* general_;
  const KernelImage* lean_;
  WorkSharing sharing_;
  int* taken_tickets_;
  Slots slots_;
};

}  // namespace spanattn::cuda

// Launching a persistent kernel, in either pass.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problem.hpp"
#include "cuda/sm90/schedule.hpp"
#include "plan/arena.hpp"

namespace spanattn::sm90 {

// Whether all rows of a sequence visit the same tiles.
bool tiles_are_equal(const plan::Geometry& geometry);

class Launch {
 public:
  // A ticket is one row of the plan for `heads_per_ticket` query heads.
  Launch(const Problem& problem, const KernelImage& kernel, plan::TileShape tile, int heads_per_ticket,
         Arena& workspace);

  [[nodiscard]] Schedule schedule(const plan::Plan& plan) const;

  // `params` is the kernel's one argument. The device must be current.
  void run(void* params) const;

 private:
  const Problem& problem_;
  const KernelImage& kernel_;
  int heads_per_ticket_;
  int clusters_;
  int* taken_tickets_ = nullptr;
};

[[noreturn]] void kernel_was_filtered_out();

}  // namespace spanattn::sm90

// How a call's work is shared among a persistent kernel's blocks. A ticket is one row of the plan: forward for the
// query heads that a tile holds, and backward for all that share a key head.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernel_image.hpp"
#include "cuda/schedule.hpp"

namespace spanattn::cuda {

int usable_processors(const Problem& problem);

// What would suit a forward kernel that can pack.
plan::PackedHeads pack_heads(const Problem& problem);

class WorkSharing {
 public:
  WorkSharing(const Problem& problem, const KernelImage& kernel);

  [[nodiscard]] plan::PackedHeads packed() const { return packed_; }
  [[nodiscard]] plan::TileShape tile() const { return tile_; }  // of the plan
  [[nodiscard]] int64_t plan_rows() const { return plan_rows_; }
  [[nodiscard]] int64_t most_tickets() const { return plan_rows_ * ticket_heads(); }
  [[nodiscard]] int clusters() const { return clusters_; }
  [[nodiscard]] plan::LastWave last_wave() const { return last_wave_; }
  [[nodiscard]] int slot_rows() const;
  [[nodiscard]] plan::WorkOrder order() const;
  // See Schedule::taken_tickets.
  [[nodiscard]] bool counts_tickets() const;

 private:
  [[nodiscard]] bool keeps_order() const { return problem_.is_backward && problem_.is_deterministic; }
  [[nodiscard]] int ticket_heads() const { return problem_.q.heads / heads_per_ticket_; }
  [[nodiscard]] bool sweeps() const;
  [[nodiscard]] plan::LastWave cut_last_wave() const;

  const Problem& problem_;
  const KernelImage& kernel_;
  plan::PackedHeads packed_;
  plan::TileShape tile_;
  int heads_per_ticket_;
  int64_t plan_rows_;
  int clusters_;
  plan::LastWave last_wave_;
};

}  // namespace spanattn::cuda

// How the main kernel and the passes beside it wait for each other.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/global.cuh"

namespace spanattn::cuda {

// Of one head. The plan is transposed, so a sequence's keys are the queries.
SPANATTN_DEVICE int count_shares(const plan::Sequence& sequence) {
  return ceil_div(sequence.keys.size(), SidePasses::kShareQueries);
}

// For one thread. A note publishes what that thread has written, or has seen written, to those who wait.
class Unit {
 public:
  SPANATTN_DEVICE Unit(const BackwardParams& params, int first_row, int head)
      : progress_(params.side.units[first_row * params.schedule.order.heads + params.ticket_heads.divide(head)]) {}

  SPANATTN_DEVICE void note_prepared() const { ptx::count_release(&progress_.prepared_shares); }
  SPANATTN_DEVICE void await_prepared(int shares) const { ptx::await_count(&progress_.prepared_shares, shares); }

  SPANATTN_DEVICE void note_finished() const { ptx::count_release(&progress_.finished_adders); }
  SPANATTN_DEVICE void await_finished(int adders) const { ptx::await_count(&progress_.finished_adders, adders); }

 private:
  UnitProgress& progress_;
};

// Whether this block of the main kernel is to end at once.
SPANATTN_DEVICE bool gives_way(const SidePasses& side) { return side && blockIdx.x >= side.counts->working_blocks; }

}  // namespace spanattn::cuda

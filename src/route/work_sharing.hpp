// How a call's work is shared among a persistent kernel's blocks. A ticket is one row of the plan: forward for the
// query heads that a tile holds, and backward for those that share a key head, or one leg of them.
#pragma once

#include "core/device.hpp"
#include "core/kernel.hpp"
#include "core/problem.hpp"
#include "cuda/pipeline/side_passes.hpp"
#include "plan/packing.hpp"
#include "plan/splits.hpp"

namespace spanattn::route {

struct WorkSharing {
  plan::PackedHeads packed;
  plan::TileShape tile;  // of the plan
  int64_t plan_rows = 0;
  int64_t most_tickets = 0;
  int clusters = 0;
  bool counts_tickets = false;  // see cuda::Schedule::taken_tickets
  bool deals_first_tickets = true;
  int64_t listed_jobs = 0;       // at most; see cuda::Schedule::jobs
  int relay_legs = 1;            // backward, the tickets that share a key head; see cuda::RelayLeg
  bool owners_write_dq = false;  // see cuda::BackwardParams
  cuda::SidePasses side;         // without its memory
  plan::WorkOrder order;
  plan::LastWave last_wave;
  int piece_rows = 0;  // of each result of the last wave

  [[nodiscard]] bool cuts_last_wave() const { return last_wave.most_pieces > 1; }
  // Nearly enough for their sweeps to stay in step.
  [[nodiscard]] bool nearly_fills_wave(int64_t tickets) const { return 4 * tickets > int64_t{3} * clusters; }
};

WorkSharing share_work(const Problem& problem, const Kernel& kernel, const DeviceInfo& info);

int heads_per_key_head(const Problem& problem);
// At most, in a sequence of the mean length.
int64_t count_seen_keys(const plan::Geometry& geometry);
int usable_processors(const Problem& problem, const DeviceInfo& info);
int count_residents(const Kernel& kernel, const DeviceInfo& info);

// What would suit a forward kernel that can pack, if it saves at least this share of the tiles.
plan::PackedHeads pack_heads(const Problem& problem, double least_saving = 0.02);

}  // namespace spanattn::route

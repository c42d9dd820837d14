#pragma once

#include "cuda/pipeline/listed_job.hpp"
#include "plan/divisor.hpp"
#include "plan/packing.hpp"
#include "plan/splits.hpp"

namespace spanattn::cuda {

// Most additive masks hold only zeros and minus infinity, and so need no general kernel. Only the device knows, so both
// kernels are launched, and one ends at once.
enum class Runs : uint8_t { kAlways, kIfMasksAdd, kUnlessMasksAdd };

// What a persistent kernel needs to find its work.
struct Schedule {
  // Starts at zero and counts the tickets that clusters have asked for. If null, all are dealt in rotation.
  int* taken_tickets;
  int dealt_tickets;  // that went to the clusters without their asking: one each, or none
  Runs runs;
  ListedJob* jobs;  // [tickets, backward also their heads]; null if the kernel is to work them out
  plan::WorkOrder order;
  plan::LastWave last_wave;  // forward only, as is the next
  plan::PackedHeads packed;
  plan::Plan plan;
  plan::Pattern pattern;
  Divisor heads_per_key_head;

  [[nodiscard]] SPANATTN_HD int key_head(int head) const { return heads_per_key_head.divide(head); }
};

}  // namespace spanattn::cuda

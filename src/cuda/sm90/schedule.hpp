#pragma once

#include "plan/work.hpp"

namespace spanattn::sm90 {

// What a persistent kernel needs to find its work.
struct Schedule {
  // Starts at zero and counts the tickets taken after each cluster's first. If null, tickets are dealt in rotation.
  int* taken_tickets;
  plan::WorkOrder order;
  plan::Plan plan;
  plan::Pattern pattern;
};

// A compiled kernel and the shape of its launch.
struct KernelImage {
  int dtype;
  const void* function;
  int shared_bytes;
  int threads;
  int blocks;  // of a cluster
};

}  // namespace spanattn::sm90

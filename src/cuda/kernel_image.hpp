// A compiled attention kernel of any architecture and pass, as the host sees it.
#pragma once

#include <span>

#include "plan/region.hpp"

namespace spanattn::cuda {

// What a kernel is tuned for. Every kernel is exact for every mask, and every head size has one for kAny.
enum class Purpose : uint8_t {
  kAny,
  kSparse,       // a pattern of blocks or spans
  kEqualRows,    // long sequences whose neighbouring query tiles visit the same key tiles
  kLargeMemory,  // a device whose blocks can have 163 KB of shared memory
};

// Of dQ's float32 sums; see QueryRows.
enum class DqLayout : uint8_t { kSlabs, kSixteens, kFours };

struct KernelImage {
  int dtype;
  int head_size;
  int value_size;
  bool is_general;
  Purpose purpose = Purpose::kAny;
  plan::TileShape tile;

  const void* function;
  int shared_bytes;
  int threads;
  int blocks = 1;             // of a cluster
  int residents = 1;          // blocks on a multiprocessor
  bool starts_early = false;  // and waits for the kernel before it by itself

  // For the backward pass.
  DqLayout dq_layout = DqLayout::kSlabs;
  int dq_marks = 0;        // of a job; see DqTurn
  bool can_cut = false;    // its last wave, as every forward kernel can
  bool can_sweep = false;  // see plan::WorkOrder::sweeping_tickets
};

// A pass's kernels, and what would suit a call.
struct KernelChoice {
  std::span<const KernelImage> kernels;
  Purpose purpose = Purpose::kAny;
};

}  // namespace spanattn::cuda

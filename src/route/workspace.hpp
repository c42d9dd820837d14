// Where a GPU pass keeps its scratch in the caller's memory. Over null memory these only measure.
//
// The kernels' 16-byte accesses cannot address every tensor. Each tensor here is the caller's if they can, or if the
// call lacks it, and otherwise room for a copy.
#pragma once

#include "cuda/kernels/params.hpp"
#include "plan/arena.hpp"
#include "route/route.hpp"

namespace spanattn::route {

// What the lean and the general kernel share.
struct MainScratch {
  MainScratch(const Problem& problem, const WorkSharing& sharing, Arena& arena);

  int* taken_tickets;
  cuda::ListedJob* jobs;
  cuda::PieceResults results;
  cuda::SidePasses side;
};

class ForwardWorkspace {
  Arena arena_;

 public:
  ForwardWorkspace(const Problem& problem, const Route& route, void* memory);
  [[nodiscard]] size_t bytes() const { return arena_.used(); }

  TokenTensor q, k, v, out, out_residual;
  MainScratch main;

  // For an 8-bit kernel. They lie here unless the call has memory for them.
  cuda::QuantisedKeys quantised;
  size_t quantised_bytes = 0;

  // With a decoder.
  cuda::PieceResults decoded;
  plan::Split* splits = nullptr;
  plan::Plan own_plan;
};

class BackwardWorkspace {
  Arena arena_;

 public:
  BackwardWorkspace(const Problem& problem, const Route& route, void* memory);
  [[nodiscard]] size_t bytes() const { return arena_.used(); }

  MainScratch main;
  TokenTensor q, k, v, out, out_residual, dout, dq, dk, dv;
  cuda::QueryRows rows;
  int64_t mark_count;
  int* dq_marks;
  int64_t relay_count;
  int* relay_counts;
};

}  // namespace spanattn::route

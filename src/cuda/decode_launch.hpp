// Launching the decoding kernel, for those of a forward call's sequences that have few queries.
#pragma once

#include "cuda/kernel_image.hpp"
#include "cuda/params.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

class DecodeLaunch {
 public:
  DecodeLaunch(const Problem& problem, Arena& workspace);

  // The rest is only for a launch that is wanted.
  [[nodiscard]] bool is_wanted() const { return kernel_ != nullptr; }
  [[nodiscard]] bool serves_all() const { return problem_.q.tokens <= decoding_.most_queries; }
  [[nodiscard]] int most_queries() const { return decoding_.most_queries; }
  [[nodiscard]] plan::TileShape tile() const { return kernel_->tile; }

  // The device must be current. If the batch has lengths of queries, the plan's segments must have been made.
  void run(const plan::Plan& plan, const ForwardParams& common) const;

 private:
  void take_slots(Arena& workspace);

  const Problem& problem_;
  const KernelImage* kernel_ = nullptr;
  plan::Decoding decoding_;
  Slots slots_;
  plan::Split* splits_ = nullptr;
  int split_count_ = 0;
};

}  // namespace spanattn::cuda

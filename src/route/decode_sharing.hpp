// Which of a forward call's sequences the decoding kernel serves, and how its blocks share their keys.
#pragma once

#include <optional>

#include "core/device.hpp"
#include "core/kernel.hpp"
#include "core/problem.hpp"
#include "plan/decoding.hpp"

namespace spanattn::route {

struct DecodeSharing {
  plan::Decoding decoding;
  // Both are 0 if no sequence can be cut.
  int64_t piece_count = 0;
  int split_count = 0;
  int blocks = 0;
  plan::EvenCut even_cut;  // it has no jobs if the blocks take shares

  [[nodiscard]] bool serves_all(const Problem& problem) const { return problem.q.tokens <= decoding.most_queries; }
};

// Nothing if the call has no sequence of few queries, as far as the host can tell.
std::optional<DecodeSharing> share_decoding(const Problem& problem, const Kernel& kernel, const DeviceInfo& info);

// For a problem whose keys are listed, in either pass.
DecodeSharing share_lists(const Problem& problem, const Kernel& kernel, const DeviceInfo& info);

}  // namespace spanattn::route

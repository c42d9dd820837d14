// The one place that decides how a call runs. It reads the kernel table, and touches no device and no tensor's memory.
#pragma once

#include <string>

#include "core/device.hpp"
#include "core/kernel.hpp"
#include "core/problem.hpp"
#include "route/decode_sharing.hpp"
#include "route/work_sharing.hpp"

namespace spanattn::route {

struct Route {
  spanattn_backend backend = SPANATTN_AUTO;      // stays so if none serves the call, or the forced one does not
  spanattn_backend passed_over = SPANATTN_AUTO;  // the one whose refusal its user should hear of, if any
  bool is_fallback = false;                      // see spanattn_dispatch

  // Both of the first two run if only the device can tell which is needed; see cuda::Runs. Neither runs if the third
  // serves every sequence, as it does all lists.
  const Kernel* lean = nullptr;
  const Kernel* general = nullptr;
  const Kernel* decoder = nullptr;
  // It serves the short sequences. If the shapes show that there are no others, the first two do not run.
  const Kernel* short_kernel = nullptr;
  bool is_all_short = false;
  WorkSharing sharing;  // of the first two, on a GPU
  DecodeSharing decode;

  plan::TileShape tile;
  // Which sequences are decoded depends on the heads, so such a call plans for itself, in the workspace. Lists need no
  // plan.
  bool takes_plan = true;
  size_t plan_bytes = 0;
  size_t workspace_bytes = 0;
  size_t quantised_bytes = 0;  // see spanattn_dispatch

  // Either, if there are two: they have the same tile.
  [[nodiscard]] const Kernel* main_kernel() const { return lean != nullptr ? lean : general; }
  [[nodiscard]] spanattn_precision precision() const { return lean != nullptr ? lean->precision : SPANATTN_FULL; }
  [[nodiscard]] bool plans_decoding(const Problem& problem) const {
    return decoder != nullptr && problem.geometry.batch.q_bounds && !problem.listing;
  }
};

// Throws only if the plan would be too large.
Route route(const Problem& problem, const DeviceInfo& info);

// Why that back end, or why none. It is apart from route() because few calls need words.
std::string reason_for(const Route& route, const Problem& problem, const DeviceInfo& info);

}  // namespace spanattn::route

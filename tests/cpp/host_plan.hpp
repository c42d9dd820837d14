// A plan in the host's memory.
#pragma once

#include <functional>
#include <vector>

#include "api/mask.hpp"
#include "plan/host_planner.hpp"
#include "random_mask.hpp"

namespace spanattn::testing {

using plan::Geometry;
using plan::Plan;
using plan::TileShape;

class HostPlan {
 public:
  // `squeeze` may lower capacities, to force the ways round an overflow.
  HostPlan(const Geometry& geometry, TileShape tile, const std::function<void(Plan&)>& squeeze = {})
      : memory_(Plan(geometry, tile, nullptr).bytes, std::byte{0xAB}), plan_(geometry, tile, memory_.data()) {
    if (squeeze) squeeze(plan_);
    plan::plan_on_host(geometry, plan_);
  }
  [[nodiscard]] const Plan& get() const { return plan_; }

 private:
  std::vector<std::byte> memory_;
  Plan plan_;
};

inline Geometry geometry_of(const RandomMask& mask) { return api::CheckedMask(mask.mask(), mask.extent()).geometry(); }

}  // namespace spanattn::testing

#pragma once

#include <span>
#include <utility>

#include "core/kernel.hpp"
#include "cuda/tile/layout.hpp"

namespace spanattn::route {

// A lean kernel ranks before a general one, and then the one whose tiles have fewer panels.
constexpr std::pair<bool, int> rank_of(const Kernel& kernel) {
  return {kernel.is_general, (kernel.head_size - 1) / cuda::kPanelColumns};
}

// Every kernel of every back end, whether or not this build has its code.
std::span<const Kernel> kernels();
// In the order of their ranks.
std::span<const Kernel> kernels_for(Pass pass);

}  // namespace spanattn::route

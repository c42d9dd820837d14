// How many backward tickets share a key head's query heads; see cuda::RelayLeg.
#pragma once

#include "route/work_sharing.hpp"

namespace spanattn::route {

// Beyond this many tokens in the mean, short sequences cannot take much of the time. A relay's sums would overwrite
// the short kernel's results, so below it only deterministic calls have one, which that kernel does not serve.
inline constexpr int kLargestShortMean = 256;

// `sharing` needs only its tile, its rows and its clusters.
int count_relay_legs(const Problem& problem, const Kernel& kernel, const WorkSharing& sharing);

}  // namespace spanattn::route

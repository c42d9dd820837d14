// Radial attention's video mask, with the rule and the rounding to blocks that LightX2V gives it. See README.md.
#pragma once

#include "plan/neighborhood.hpp"

namespace spanattn::plan {

// `keep` has blocks() x blocks() bytes.
void radial(Video video, uint8_t* keep);

}  // namespace spanattn::plan

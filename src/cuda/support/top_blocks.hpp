#pragma once

#include "core/top_blocks.hpp"

namespace spanattn::cuda {

// Two launches. The first reads q and k once, and takes nearly all of the time.
void choose_blocks_on_device(const BlockChoice& choice, int device, void* stream);

}  // namespace spanattn::cuda

#pragma once

#include "core/append.hpp"

namespace spanattn::cuda {

// One launch for k, v, q and the new lengths.
void append_on_device(const Appending& appending, int device, void* stream);

}  // namespace spanattn::cuda

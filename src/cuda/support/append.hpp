#pragma once

#include "core/append.hpp"

namespace spanattn::cuda {

// One launch for k, v, q and the new lengths. It records a bad value for the device.
void append_on_device(Appending appending, int device, void* stream);

}  // namespace spanattn::cuda

#pragma once

#include "core/device.hpp"

namespace spanattn::cuda {

// Of any device. It asks the driver only about a GPU, and makes no context.
DeviceInfo describe(spanattn_device device);

}  // namespace spanattn::cuda

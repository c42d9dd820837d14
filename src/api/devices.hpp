// What the library can learn of a device, and of the settings that concern it.
#pragma once

#include <string>

#include "core/device.hpp"

namespace spanattn::api {

DeviceInfo describe(spanattn_device device);

// Empty if the back end can run on the device.
std::string why_unusable(int backend, spanattn_device device);

}  // namespace spanattn::api

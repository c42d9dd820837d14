// The back ends, and the devices that each can run on.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "core/device.hpp"

namespace spanattn::route {

struct Backend {
  spanattn_backend id;
  const char* name;
  std::optional<spanattn_device_type> device_type;  // or any
  int least_capability = 0;
  int most_capability = INT32_MAX;
  const char* capabilities = "";  // in words

  [[nodiscard]] bool runs_on(const DeviceInfo& info) const {
    return (!device_type || device_type == info.device.type) && least_capability <= info.capability &&
           info.capability <= most_capability;
  }

  // For a device that it does not run on: the cause and the cure. It fits spanattn_dispatch's reason.
  [[nodiscard]] std::string why_unusable(const DeviceInfo& info) const;
};

// The fastest first, but see triton_beats_sm80.
inline constexpr std::array kBackends{
    Backend{.id = SPANATTN_SM90,
            .name = "sm90",
            .device_type = SPANATTN_CUDA,
            .least_capability = 90,
            .most_capability = 90,
            .capabilities = "9.0"},
    Backend{.id = SPANATTN_SM80,
            .name = "sm80",
            .device_type = SPANATTN_CUDA,
            .least_capability = 80,
            .capabilities = "8.0 or later"},
    Backend{.id = SPANATTN_CPU, .name = "cpu", .device_type = SPANATTN_HOST},
    Backend{.id = SPANATTN_TRITON, .name = "triton"},  // its caller knows which devices Triton serves
    Backend{.id = SPANATTN_PORTABLE, .name = "portable"},
};

// Throws if there is none.
const Backend& backend_by_id(int id);

}  // namespace spanattn::route

// All that route() knows of a device, so that tests can describe one that the machine lacks.
#pragma once

#include <spanattn/spanattn.h>

#include <string>

#include "core/error.hpp"

namespace spanattn {

struct DeviceInfo {
  spanattn_device device{};

  // The rest is for NVIDIA's GPUs. Versions are CUDA's own numbers, such as 12040.
  int runtime_version = 0;        // 0 if the library was built without CUDA
  int driver_version = 0;         // 0 if there is no driver
  const char* driver_error = "";  // what it said if it could not describe the GPU
  int capability = 0;             // the compute capability times ten, or 0 in any of those cases
  int processors = 0;
  int block_shared_bytes = 0;
  int processor_shared_bytes = 0;
  bool wants_small_tiles = false;  // SPANATTN_SM80_TILES
  bool avoids_fp8 = false;         // SPANATTN_FP8

  [[nodiscard]] bool has_fp8() const { return capability >= 89 && !avoids_fp8; }
};

inline std::string device_name(spanattn_device device) {
  if (device.type == SPANATTN_HOST) return "cpu";
  return join(device.type == SPANATTN_CUDA ? "cuda:" : "non-CUDA device ", device.index);
}

inline std::string old_driver_advice(int driver, int runtime) {
  const auto name = [](int version) { return join("CUDA ", version / 1000, ".", version % 1000 / 10); };
  if (driver == 0) return "no NVIDIA driver was found; install one that supports " + name(runtime);
  // nvcc 12.4 is the oldest that builds the library, and a driver runs what its own major version has built.
  const bool can_rebuild = driver >= 12000 && driver / 1000 < runtime / 1000;
  return join("the NVIDIA driver supports ", name(driver), ", and this library was built with ", name(runtime),
              "; update the driver", can_rebuild ? join(", or build spanattn with an nvcc ", driver / 1000, ".x") : "");
}

}  // namespace spanattn

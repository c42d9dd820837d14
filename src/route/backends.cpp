#include "route/backends.hpp"

#include <algorithm>

namespace spanattn::route {

std::string Backend::why_unusable(const DeviceInfo& info) const {
  constexpr int kAmpere = 80;
  if (device_type == SPANATTN_HOST) return "it needs CPU tensors";
  if (info.runtime_version == 0)
    return "this library was built without CUDA; put nvcc 12.4 or later on PATH and build spanattn afresh";
  if (info.device.type != SPANATTN_CUDA) return join("it needs an NVIDIA GPU of compute capability ", capabilities);
  if (info.capability > 0) {
    return join("it needs compute capability ", capabilities, ", and this GPU has ", info.capability / 10, ".",
                info.capability % 10,
                info.capability < kAmpere ? "; use an Ampere GPU or a newer one, or choose the portable back end" : "");
  }
  if (info.driver_version / 1000 < info.runtime_version / 1000)
    return old_driver_advice(info.driver_version, info.runtime_version);
  return join("the NVIDIA driver says \"", info.driver_error, "\"; check that nvidia-smi works and lists this GPU");
}

const Backend& backend_by_id(int id) {
  const auto* found = std::ranges::find(kBackends, id, &Backend::id);
  if (found == kBackends.end()) bad_value("backend is ", id, "; it must be a spanattn_backend");
  return *found;
}

}  // namespace spanattn::route

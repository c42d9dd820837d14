#include "api/devices.hpp"

#include <cstdlib>
#include <string_view>

#include "cuda/host/device.hpp"
#include "route/backends.hpp"

namespace spanattn::api {
namespace {

// For a variable of the environment that has only this value.
bool is_set_to(const char* name, std::string_view value) {
  const char* variable = std::getenv(name);
  const std::string_view given = variable == nullptr ? "" : variable;
  if (!given.empty() && given != value) bad_value(name, " is '", given, "'; it must be '", value, "' or empty");
  return !given.empty();
}

}  // namespace

DeviceInfo describe(spanattn_device device) {
#ifdef SPANATTN_WITH_CUDA
  DeviceInfo info = cuda::describe(device);
#else
  DeviceInfo info{.device = device};
#endif
  info.wants_small_tiles = info.capability > 0 && is_set_to("SPANATTN_SM80_TILES", "small");
  info.avoids_fp8 = info.capability > 0 && is_set_to("SPANATTN_FP8", "off");
  return info;
}

std::string why_unusable(int backend, spanattn_device device) {
  const route::Backend& asked = route::backend_by_id(backend);
  const DeviceInfo info = describe(device);
  return asked.runs_on(info) ? "" : asked.why_unusable(info);
}

}  // namespace spanattn::api

#include "api/devices.hpp"

#include <cstdlib>
#include <string_view>

#include "cuda/host/device.hpp"
#include "route/backends.hpp"

namespace spanattn::api {
namespace {

bool wants_small_tiles() {
  const char* variable = std::getenv("SPANATTN_SM80_TILES");
  const std::string_view tiles = variable == nullptr ? "" : variable;
  if (!tiles.empty() && tiles != "small")
    bad_value("SPANATTN_SM80_TILES is '", tiles, "'; it must be 'small' or empty");
  return !tiles.empty();
}

}  // namespace

DeviceInfo describe(spanattn_device device) {
#ifdef SPANATTN_WITH_CUDA
  DeviceInfo info = cuda::describe(device);
#else
  DeviceInfo info{.device = device};
#endif
  info.wants_small_tiles = info.capability > 0 && wants_small_tiles();
  return info;
}

std::string why_unusable(int backend, spanattn_device device) {
  const route::Backend& asked = route::backend_by_id(backend);
  const DeviceInfo info = describe(device);
  return asked.runs_on(info) ? "" : asked.why_unusable(info);
}

}  // namespace spanattn::api

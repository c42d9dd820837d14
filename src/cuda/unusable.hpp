// Why the kernels cannot run on a GPU, and what its user can do about it. Each fits spanattn_dispatch's reason.
#pragma once

#include <string>

#include "core/error.hpp"

namespace spanattn::cuda {

inline std::string without_kernels() {
  return "this library was built without CUDA; put nvcc 12.4 or later on PATH and build spanattn afresh";
}

// Versions are CUDA's own numbers, such as 12040. The driver's is 0 if there is none.
inline std::string with_old_driver(int driver, int runtime) {
  const auto name = [](int version) { return join("CUDA ", version / 1000, ".", version % 1000 / 10); };
  if (driver == 0) return "no NVIDIA driver was found; install one that supports " + name(runtime);
  // nvcc 12.4 is the oldest that builds the library, and a driver runs what its own major version has built.
  const bool can_rebuild = driver >= 12000 && driver / 1000 < runtime / 1000;
  return join("the NVIDIA driver supports ", name(driver), ", and this library was built with ", name(runtime),
              "; update the driver", can_rebuild ? join(", or build spanattn with an nvcc ", driver / 1000, ".x") : "");
}

inline std::string with_other_gpu(int major, int minor, const char* needed) {
  constexpr int kAmpere = 8;
  return join("it needs compute capability ", needed, ", and this GPU has ", major, ".", minor,
              major < kAmpere ? "; use an Ampere GPU or a newer one, or choose the portable back end" : "");
}

}  // namespace spanattn::cuda

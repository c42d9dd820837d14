#include "cuda/sm90/backend.hpp"

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace spanattn::sm90 {

std::string why_unusable(spanattn_device device) {
  if (device.type != SPANATTN_CUDA) return "it needs an NVIDIA GPU of compute capability 9.0";
  try {
    const int major = cuda::device_attribute(cudaDevAttrComputeCapabilityMajor, device.index);
    const int minor = cuda::device_attribute(cudaDevAttrComputeCapabilityMinor, device.index);
    if (major == 9 && minor == 0) return {};
    return join("it needs compute capability 9.0, and this GPU has ", major, ".", minor);
  } catch (const Failure& failure) {
    return failure.what();
  }
}

}  // namespace spanattn::sm90

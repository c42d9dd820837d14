#include "cuda/runtime.hpp"

#include <dlfcn.h>

#include "core/error.hpp"

namespace spanattn::cuda {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Failure(SPANATTN_FAILED, join(what, " failed: ", cudaGetErrorString(status)));
}

void* driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = driver == nullptr ? nullptr : dlsym(driver, name);
  if (symbol == nullptr) throw Failure(SPANATTN_FAILED, join("the CUDA driver has no ", name));
  return symbol;
}

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking the CUDA driver about the device");
  return value;
}

std::string why_not_capable(spanattn_device device, plan::Interval capabilities, const char* needed) {
  if (device.type != SPANATTN_CUDA) return join("it needs an NVIDIA GPU of compute capability ", needed);
  try {
    const int major = device_attribute(cudaDevAttrComputeCapabilityMajor, device.index);
    const int minor = device_attribute(cudaDevAttrComputeCapabilityMinor, device.index);
    if (capabilities.contains({10 * major + minor, 10 * major + minor + 1})) return {};
    return join("it needs compute capability ", needed, ", and this GPU has ", major, ".", minor);
  } catch (const Failure& failure) {
    return failure.what();
  }
}

DeviceScope::DeviceScope(int device) {
  static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  restore_ = set_context;
  get_context(&previous_);
  check(cudaSetDevice(device), "cudaSetDevice");
}

DeviceScope::~DeviceScope() { restore_(previous_); }

}  // namespace spanattn::cuda

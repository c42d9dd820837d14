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

DeviceScope::DeviceScope(int device) {
  static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  restore_ = set_context;
  get_context(&previous_);
  check(cudaSetDevice(device), "cudaSetDevice");
}

DeviceScope::~DeviceScope() { restore_(previous_); }

}  // namespace spanattn::cuda

// The CUDA runtime and driver, with failures as exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace spanattn::cuda {

void check(cudaError_t status, const char* what);

// Looked up at run time, so that the library loads on machines without a driver.
void* driver_symbol(const char* name);

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_symbol(name));
}

int device_attribute(cudaDeviceAttr attribute, int device);

// Makes a device current, and afterwards restores the thread's context, or its having none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  decltype(cuCtxSetCurrent)* restore_;
  CUcontext previous_ = nullptr;
};

}  // namespace spanattn::cuda

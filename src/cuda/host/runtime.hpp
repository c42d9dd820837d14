// The CUDA runtime and driver, with failures as exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <spanattn/spanattn.h>

#include <cstdint>

namespace spanattn::cuda {

void check(cudaError_t status, const char* what);

template <class T>
void clear(T* values, int64_t count, void* stream) {
  if (count > 0)
    check(cudaMemsetAsync(values, 0, count * sizeof(T), static_cast<cudaStream_t>(stream)), "clearing memory");
}

// Looked up at run time, so that the library loads on machines without a driver.
void* driver_symbol(const char* name);

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_symbol(name));
}

// Makes a device current, and afterwards restores the thread's context, or its having none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  decltype(cuCtxSetCurrent)* restore_ = nullptr;
  CUcontext previous_ = nullptr;
};

}  // namespace spanattn::cuda

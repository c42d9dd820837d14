#include "cuda/host/runtime.hpp"

#include <dlfcn.h>

#include <string>

#include "core/device.hpp"

namespace spanattn::cuda {
namespace {

std::string in_words(cudaError_t status) {
  // An older driver of the runtime's own major version fails only at PTX that it has to compile.
  if (status != cudaErrorInsufficientDriver && status != cudaErrorUnsupportedPtxVersion) {
    return cudaGetErrorString(status);
  }
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return old_driver_advice(driver, CUDART_VERSION);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Failure(SPANATTN_FAILED, join(what, " failed: ", in_words(status)));
}

void* driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = driver == nullptr ? nullptr : dlsym(driver, name);
  if (symbol == nullptr) throw Failure(SPANATTN_FAILED, join("the CUDA driver has no ", name));
  return symbol;
}

DeviceScope::DeviceScope(int device) {
  static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  thread_local int last_device = -1;
  thread_local CUcontext its_context = nullptr;
  get_context(&previous_);
  if (device == last_device && previous_ == its_context) return;  // small calls would notice the switch
  check(cudaSetDevice(device), "cudaSetDevice");
  restore_ = set_context;
  last_device = device;
  get_context(&its_context);
}

DeviceScope::~DeviceScope() {
  if (restore_ != nullptr) restore_(previous_);
}

}  // namespace spanattn::cuda

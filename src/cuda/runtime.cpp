#include "cuda/runtime.hpp"

#include <dlfcn.h>

#include "core/error.hpp"
#include "cuda/unusable.hpp"

namespace spanattn::cuda {
namespace {

std::string describe(cudaError_t status) {
  // An older driver of the runtime's own major version fails only at PTX that it has to compile.
  if (status != cudaErrorInsufficientDriver && status != cudaErrorUnsupportedPtxVersion) {
    return cudaGetErrorString(status);
  }
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return with_old_driver(driver, CUDART_VERSION);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Failure(SPANATTN_FAILED, join(what, " failed: ", describe(status)));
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
  int major = 0;
  int minor = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device.index);
  if (status != cudaSuccess) {
    cudaGetLastError();
    if (status == cudaErrorInsufficientDriver) return describe(status);
    return join("the NVIDIA driver says \"", describe(status), "\"; check that nvidia-smi works and lists this GPU");
  }
  if (capabilities.contains({10 * major + minor, 10 * major + minor + 1})) return {};
  return with_other_gpu(major, minor, needed);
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

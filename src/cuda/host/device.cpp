#include "cuda/host/device.hpp"

#include <cuda_runtime_api.h>

#include <map>

namespace spanattn::cuda {
namespace {

DeviceInfo ask_driver(DeviceInfo info) {
  cudaError_t status = cudaSuccess;
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&value, attribute, info.device.index);
    return value;
  };
  cudaDriverGetVersion(&info.driver_version);
  info.processors = ask(cudaDevAttrMultiProcessorCount);
  info.block_shared_bytes = ask(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  info.processor_shared_bytes = ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int capability = 10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor);
  if (status == cudaSuccess) {
    info.capability = capability;
  } else {
    cudaGetLastError();  // or the next launch would report it again
    info.driver_error = cudaGetErrorString(status);
  }
  return info;
}

}  // namespace

DeviceInfo describe(spanattn_device device) {
  const DeviceInfo unasked{.device = device, .runtime_version = CUDART_VERSION};
  if (device.type != SPANATTN_CUDA) return unasked;
  thread_local std::map<int, DeviceInfo> gpus;
  DeviceInfo& gpu = gpus[device.index];
  if (gpu.capability == 0) gpu = ask_driver(unasked);
  return gpu;
}

}  // namespace spanattn::cuda

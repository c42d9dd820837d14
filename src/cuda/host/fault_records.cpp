#include "cuda/host/fault_records.hpp"

#include <array>
#include <atomic>
#include <mutex>
#include <new>

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kMostDevices = 256;

struct Records {
  std::mutex mutex;
  std::array<std::atomic<FaultRecord*>, kMostDevices> of_device{};
};

Records& records() {
  static Records all;
  return all;
}

// Never freed, since a captured graph may write to it for as long as the process lives.
FaultRecord* allocate_record() {
  // The first call may be captured, and any capture but a relaxed one forbids allocating.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, sizeof(FaultRecord), cudaHostAllocPortable | cudaHostAllocMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  check(status, "allocating pinned memory");
  return new (memory) FaultRecord;
}

}  // namespace

FaultRecord* fault_record(int device) {
  std::atomic<FaultRecord*>& record = records().of_device.at(device);
  if (record.load() == nullptr) {
    const std::scoped_lock lock(records().mutex);
    if (record.load() == nullptr) record = allocate_record();
  }
  return record;
}

Fault take_fault(int device) {
  FaultRecord* record = device >= 0 && device < kMostDevices ? records().of_device[device].load() : nullptr;
  if (record == nullptr) return {};
  const std::atomic_ref state(record->state);
  if (state != FaultRecord::kWritten) return {};
  const std::scoped_lock lock(records().mutex);
  if (state != FaultRecord::kWritten) return {};  // another thread has taken it
  const Fault fault = record->fault;
  state = FaultRecord::kEmpty;
  return fault;
}

}  // namespace spanattn::cuda

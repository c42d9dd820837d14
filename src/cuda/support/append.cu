#include "cuda/support/append.hpp"

#include <bit>

#include "cuda/host/fault_records.hpp"
#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostFinishers = 32;  // blocks, each of which reads all the offsets

// threadIdx.x counts a row's pieces, and the rest of the grid counts rows.
template <class Number, int kWidth>
__global__ void __launch_bounds__(kThreads) append_rows(const __grid_constant__ Appending appending) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = first; index < appending.rows(); index += step) {
    const AppendedRow row(appending, index);
    for (int64_t piece = threadIdx.x; piece < row.pieces(kWidth); piece += blockDim.x) {
      row.write<Number, kWidth>(static_cast<int>(piece));
    }
  }

  const int finishers = clamp_to(ceil_div(appending.sequences, kThreads), 1, clamp_to(gridDim.x, 1, kMostFinishers));
  if (blockIdx.x >= finishers) return;
  const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const bool has_bad_offsets = __syncthreads_or(appending.audit_offsets(thread, kThreads) ? 1 : 0) != 0;
  for (int64_t sequence = blockIdx.x * kThreads + thread; sequence < appending.sequences;
       sequence += finishers * kThreads)
    appending.finish(static_cast<int>(sequence), has_bad_offsets);
}

}  // namespace

void append_on_device(Appending appending, int device, void* stream) {
  const DeviceScope scope(device);
  appending.record = fault_record(device);
  const bool is_wide = is_aligned(appending);
  const int pieces = appending.transfers[0].from.size / (is_wide ? kAppendedWidth : 1);
  const unsigned lanes = std::bit_floor<unsigned>(clamp_to(pieces, 1, 32));
  const dim3 block(lanes, kThreads / lanes);
  const int blocks = clamp_to(ceil_div<int64_t>(appending.rows(), block.y), 1, INT32_MAX);
  with_appended_type(appending, [&](auto number) {
    using Number = decltype(number);
    const auto kernel = is_wide ? append_rows<Number, kAppendedWidth> : append_rows<Number, 1>;
    kernel<<<blocks, block, 0, static_cast<cudaStream_t>(stream)>>>(appending);
  });
  check(cudaGetLastError(), "launching the append");
}

}  // namespace spanattn::cuda

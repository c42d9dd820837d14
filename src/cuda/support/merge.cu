#include "cuda/support/merge.hpp"

#include <bit>

#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;  // the columns of a thread: 16 bytes of a 16-bit dtype

// threadIdx.x counts along a row, and the rest of the grid counts rows.
template <class From, class To, bool kIsAligned>
__global__ void __launch_bounds__(kThreads) merge_rows(const __grid_constant__ Merging merging) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < merging.out.vectors(); index += step) {
    const MergedRow row(merging, index);
    const auto columns = static_cast<unsigned>(greater(merging.out.size, 1));
    for (unsigned column = threadIdx.x * kWidth; column < columns; column += blockDim.x * kWidth) {
      row.write<From, To, kWidth, kIsAligned>(static_cast<int>(column));
    }
  }
}

}  // namespace

void merge_on_device(const Merging& merging, int device, void* stream) {
  const DeviceScope scope(device);
  const unsigned lanes = std::bit_floor<unsigned>(clamp_to(ceil_div(merging.out.size, kWidth), 1, 32));
  const dim3 block(lanes, kThreads / lanes);
  const int blocks = clamp_to(ceil_div<int64_t>(merging.out.vectors(), block.y), 1, INT32_MAX);
  with_merged_types(merging, [&](auto from, auto to) {
    using From = decltype(from);
    using To = decltype(to);
    const auto kernel = is_aligned(merging, kWidth) ? merge_rows<From, To, true> : merge_rows<From, To, false>;
    kernel<<<blocks, block, 0, static_cast<cudaStream_t>(stream)>>>(merging);
  });
  check(cudaGetLastError(), "launching the merge");
}

}  // namespace spanattn::cuda

#include "cuda/support/top_blocks.hpp"

#include <bit>

#include "cuda/host/runtime.hpp"
#include "cuda/tile/teams.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kPoolThreads = 128;
constexpr int kInFlight = 8;  // loads of a thread
constexpr int kChoiceThreads = Pooled::kGroup * kWarpSize;

// threadIdx.x counts along a token's channels, and threadIdx.y along the block's tokens.
template <class Value, int kWidth>
__global__ void __launch_bounds__(kPoolThreads, 6) pool_blocks(const __grid_constant__ BlockChoice choice) {
  struct alignas(sizeof(Value) * kWidth) Pack {
    Value values[kWidth];
  };
  __shared__ float slices[kPoolThreads * kWidth];
  const auto lanes = static_cast<int>(blockDim.x);
  const auto slice_count = static_cast<int>(blockDim.y);
  const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const int64_t query_pieces = choice.q.pieces();
  for (int64_t index = blockIdx.x; index < query_pieces + choice.k.pieces(); index += gridDim.x) {
    const Pooled& pooled = index < query_pieces ? choice.q : choice.k;
    const TokenTensor& tensor = pooled.tensor;
    const PooledPiece<Value> piece(pooled, index < query_pieces ? index : index - query_pieces);
    for (int64_t first_channel = 0; first_channel < tensor.size; first_channel += lanes * kWidth) {
      const int64_t channel = first_channel + threadIdx.x * kWidth;
      const int tokens = channel < tensor.size ? piece.tokens : 0;
      const Value* column = piece.values + channel * tensor.element_stride;
      float sums[kWidth] = {};
      for (int64_t first = threadIdx.y; first < tokens; first += kInFlight * slice_count) {
        Pack packs[kInFlight] = {};
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const int64_t token = first + n * slice_count;
          if (token < tokens) packs[n] = *reinterpret_cast<const Pack*>(column + token * tensor.token_stride);
        }
#pragma unroll
        for (const Pack& pack : packs) {
#pragma unroll
          for (int e = 0; e < kWidth; ++e) sums[e] += static_cast<float>(pack.values[e]);
        }
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) slices[thread * kWidth + e] = sums[e];
      __syncthreads();
      for (int own = thread; own < lanes * kWidth && first_channel + own < tensor.size; own += kPoolThreads) {
        float sum = 0;
        for (int slice = 0; slice < slice_count; ++slice) sum += slices[slice * lanes * kWidth + own];
        piece.means[(first_channel + own) * pooled.pitch()] = sum / static_cast<float>(greater(piece.tokens, 1));
      }
      __syncthreads();
    }
  }
}

// A thread scores a key block against a group of query blocks, and then a warp selects for each of those.
__global__ void __launch_bounds__(kChoiceThreads, 3) choose_blocks(const __grid_constant__ BlockChoice choice) {
  WarpTeam team;
  for (int64_t index = blockIdx.x; index < choice.groups(); index += gridDim.x) {
    const ScoredGroup group(choice, index, static_cast<int>(blockIdx.x));
    for (int64_t column = threadIdx.x; column < group.columns(); column += kChoiceThreads) {
      group.score(static_cast<int>(column));
    }
    __syncthreads();
    if (const auto row = static_cast<int>(threadIdx.x / kWarpSize); row < group.rows()) group.select(row, team);
    __syncthreads();
  }
}

bool lies_in_packs(const TokenTensor& tensor, int width) {
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.element_stride == 1 &&
         (tensor.size | tensor.batch_stride | tensor.token_stride | tensor.head_stride) % width == 0;
}

}  // namespace

void choose_blocks_on_device(const BlockChoice& choice, int device, void* stream) {
  const DeviceScope scope(device);
  auto* queue = static_cast<cudaStream_t>(stream);
  with_pooled_type(choice.q.tensor.dtype, [&](auto value) {
    using Value = decltype(value);
    constexpr int kWidth = 16 / sizeof(Value);
    const bool is_packed = lies_in_packs(choice.q.tensor, kWidth) && lies_in_packs(choice.k.tensor, kWidth);
    const int packs = ceil_div(choice.q.tensor.size, is_packed ? kWidth : 1);
    const unsigned lanes = std::bit_ceil<unsigned>(clamp_to(packs, 1, kPoolThreads));
    const auto kernel = is_packed ? pool_blocks<Value, kWidth> : pool_blocks<Value, 1>;
    const int blocks = clamp_to(choice.q.pieces() + choice.k.pieces(), 1, INT32_MAX);
    kernel<<<blocks, dim3(lanes, kPoolThreads / lanes), 0, queue>>>(choice);
  });
  choose_blocks<<<choice.workers, kChoiceThreads, 0, queue>>>(choice);
  check(cudaGetLastError(), "launching the choice of blocks");
}

}  // namespace spanattn::cuda

#include "cuda/aligned.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

int element_bytes(const TokenTensor& tensor) {
  return tensor.dtype == SPANATTN_FLOAT32 ? 4 : tensor.dtype == SPANATTN_INT8 ? 1 : 2;
}

// A residual's bytes are accessed with as many elements of its out.
int alignment_of(const TokenTensor& tensor) { return tensor.dtype == SPANATTN_INT8 ? 8 : 16; }

// A warp a vector.
template <class Value>
__global__ void copy_vectors(TokenTensor from, TokenTensor to, float sign) {
  const int size = min(from.size, to.size);
  for (int64_t n = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; n < from.vectors(); n += gridDim.x * blockDim.y) {
    const auto head = static_cast<int>(n % from.heads);
    const auto flat_token = static_cast<int>(n / from.heads);
    const int batch = flat_token / from.tokens;
    const int token = flat_token % from.tokens;
    const Value* source = static_cast<const Value*>(from.data) + from.offset(batch, token, head);
    Value* target = static_cast<Value*>(to.data) + to.offset(batch, token, head);
    for (int e = static_cast<int>(threadIdx.x); e < size; e += warpSize) {
      target[e * to.element_stride] = Value(sign * static_cast<float>(source[e * from.element_stride]));
    }
  }
}

bool is_aligned(const TokenTensor& tensor) {
  if (tensor.dtype == SPANATTN_ABSENT) return true;
  const auto steps_evenly = [&](int size, int64_t stride) {
    constexpr int64_t kLargestStrideBytes = int64_t{1} << 40;  // TMA's
    const int64_t bytes = stride * element_bytes(tensor);
    return size == 1 || (bytes % alignment_of(tensor) == 0 && bytes >= 0 && bytes < kLargestStrideBytes);
  };
  return reinterpret_cast<uintptr_t>(tensor.data) % alignment_of(tensor) == 0 &&
         (tensor.element_stride == 1 || tensor.size == 1) && steps_evenly(tensor.heads, tensor.head_stride) &&
         steps_evenly(tensor.tokens, tensor.token_stride) && steps_evenly(tensor.batch, tensor.batch_stride);
}

TokenTensor take_padded_like(const TokenTensor& tensor, Arena& arena) {
  const int unit = alignment_of(tensor) / element_bytes(tensor);
  TokenTensor padded = tensor.contiguous(ceil_div(tensor.size, unit) * unit);
  padded.data = arena.take<std::byte>(padded.vectors() * padded.size * element_bytes(tensor));
  return padded;
}

}  // namespace

TokenTensor readable_copy(const TokenTensor& tensor, Arena& workspace) {
  TokenTensor copy = take_padded_like(tensor, workspace);
  copy.size = tensor.size;  // the padding is never written, so it must not be read
  return copy;
}

TokenTensor readable(const TokenTensor& tensor, Arena& workspace) {
  return is_aligned(tensor) ? tensor : readable_copy(tensor, workspace);
}

TokenTensor writable(const TokenTensor& tensor, Arena& workspace) {
  const bool is_whole = tensor.size * element_bytes(tensor) % alignment_of(tensor) == 0;
  return is_whole && is_aligned(tensor) ? tensor : take_padded_like(tensor, workspace);
}

void copy_unless_same(const TokenTensor& from, const TokenTensor& to, void* stream, float sign) {
  if (from.data == to.data || from.vectors() == 0) return;
  const dim3 block(32, 8);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(ceil_div<int64_t>(from.vectors(), block.y), 1 << 16));
  const auto kernel = from.dtype == SPANATTN_FLOAT32    ? copy_vectors<float>
                      : from.dtype == SPANATTN_BFLOAT16 ? copy_vectors<nv_bfloat16>
                      : from.dtype == SPANATTN_INT8     ? copy_vectors<int8_t>
                                                        : copy_vectors<half>;
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(stream)>>>(from, to, sign);
  check(cudaGetLastError(), "launching a copy");
}

}  // namespace spanattn::cuda

#include "cuda/support/copy.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "core/dtypes.hpp"
#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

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

}  // namespace

void copy_unless_same(const TokenTensor& from, const TokenTensor& to, void* stream, float sign) {
  if (from.data == to.data || from.vectors() == 0) return;
  const dim3 block(32, 8);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(ceil_div<int64_t>(from.vectors(), block.y), 1 << 16));
  const auto kernel =
      for_dtype<decltype(&copy_vectors<float>)>(from.dtype, {{SPANATTN_FLOAT32, copy_vectors<float>},
                                                             {SPANATTN_BFLOAT16, copy_vectors<nv_bfloat16>},
                                                             {SPANATTN_INT8, copy_vectors<int8_t>},
                                                             {SPANATTN_FLOAT16, copy_vectors<half>}});
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(stream)>>>(from, to, sign);
  check(cudaGetLastError(), "launching a copy");
}

}  // namespace spanattn::cuda

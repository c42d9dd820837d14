#include "cuda/support/copy.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "core/dtypes.hpp"
#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

// A warp a vector.
template <class Value, class Source = Value>
__global__ void copy_vectors(TokenTensor from, TokenTensor to, float factor, bool adds) {
  const int size = min(from.size, to.size);
  for (int64_t n = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; n < from.vectors(); n += gridDim.x * blockDim.y) {
    const auto head = static_cast<int>(n % from.heads);
    const auto flat_token = static_cast<int>(n / from.heads);
    const int batch = flat_token / from.tokens;
    const int token = flat_token % from.tokens;
    const Source* source = static_cast<const Source*>(from.data) + from.offset(batch, token, head);
    Value* target = static_cast<Value*>(to.data) + to.offset(batch, token, head);
    for (int e = static_cast<int>(threadIdx.x); e < size; e += warpSize) {
      Value& element = target[e * to.element_stride];
      const float value = factor * static_cast<float>(source[e * from.element_stride]);
      element = Value(adds ? static_cast<float>(element) + value : value);
    }
  }
}

using Copier = decltype(&copy_vectors<float>);

void launch_copy(Copier kernel, const TokenTensor& from, const TokenTensor& to, float factor, bool adds, void* stream) {
  if (from.vectors() == 0) return;
  const dim3 block(32, 8);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(ceil_div<int64_t>(from.vectors(), block.y), 1 << 16));
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(stream)>>>(from, to, factor, adds);
  check(cudaGetLastError(), "launching a copy");
}

}  // namespace

void copy_unless_same(const TokenTensor& from, const TokenTensor& to, void* stream, float sign) {
  if (from.data == to.data) return;
  if (from.dtype == SPANATTN_FLOAT32) return write_sums(from, to, sign, /*adds=*/false, stream);
  const auto kernel = for_dtype<Copier>(from.dtype, {{SPANATTN_BFLOAT16, copy_vectors<nv_bfloat16>},
                                                     {SPANATTN_INT8, copy_vectors<int8_t>},
                                                     {SPANATTN_FLOAT8_E4M3FN, copy_vectors<int8_t>},
                                                     {SPANATTN_FLOAT16, copy_vectors<half>}});
  launch_copy(kernel, from, to, sign, /*adds=*/false, stream);
}

void write_sums(const TokenTensor& sums, const TokenTensor& to, float factor, bool adds, void* stream) {
  const auto kernel = for_dtype<Copier>(to.dtype, {{SPANATTN_FLOAT32, copy_vectors<float>},
                                                   {SPANATTN_BFLOAT16, copy_vectors<nv_bfloat16, float>},
                                                   {SPANATTN_FLOAT16, copy_vectors<half, float>}});
  launch_copy(kernel, sums, to, factor, adds, stream);
}

}  // namespace spanattn::cuda

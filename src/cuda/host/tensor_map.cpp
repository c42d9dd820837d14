#include "cuda/host/tensor_map.hpp"

#include <array>

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/tile/wgmma_layout.hpp"

namespace spanattn::sm90 {
namespace {

CUtensorMap make_map(const TokenTensor& tensor, int height, int heads, int rows, int origins) {
  static const auto encode = cuda::driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto extent = [](int64_t size) { return static_cast<cuuint64_t>(size); };
  // The stride of an axis of one means nothing, and may be one that TMA refuses.
  const auto bytes = [](int size, int64_t stride) { return static_cast<cuuint64_t>(size > 1 ? 2 * stride : 0); };
  const cuuint64_t row_bytes = bytes(tensor.tokens, tensor.token_stride);
  const std::array sizes{extent(tensor.size), extent(rows), extent(origins), extent(tensor.heads),
                         extent(tensor.batch)};
  const std::array strides{row_bytes, row_bytes, bytes(tensor.heads, tensor.head_stride),
                           bytes(tensor.batch, tensor.batch_stride)};
  const std::array<cuuint32_t, 5> box{kPanelColumns, static_cast<cuuint32_t>(height), 1, static_cast<cuuint32_t>(heads),
                                      1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};

  CUtensorMap map;
  // Only the width of the type matters to a copy.
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), tensor.data, sizes.data(), strides.data(), box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw Failure(SPANATTN_FAILED, join("cuTensorMapEncodeTiled failed with code ", result));
  return map;
}

}  // namespace

CUtensorMap make_plain_map(const TokenTensor& tensor, int height, int heads) {
  return make_map(tensor, height, heads, tensor.tokens, 1);
}

CUtensorMap make_clipping_map(const TokenTensor& tensor, int height) {
  return make_map(tensor, height, 1, height, tensor.tokens);
}

}  // namespace spanattn::sm90

#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_eight_bit/params.hpp"

namespace spanattn::sm90 {

void launch_eight_bit(const Kernel& kernel, const cuda::Grid& grid, const cuda::EightBitParams& common) {
  EightBitParams params{common};
  const plan::PackedHeads packed = params.schedule.packed;
  params.q_map = make_plain_map(params.q, packed.queries(kernel.tile.queries) / kernel.blocks, packed.count);
  if (params.out.dtype != SPANATTN_FLOAT32) params.out_map = make_plain_map(params.out, kWarpRows);
  grid.launch(&params);
}

}  // namespace spanattn::sm90

// A forward call's results that hold one number, or two, for each query and head.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/tile/row_totals.cuh"

namespace spanattn::cuda {

// Those of one row. The call may lack any but the lse.
struct RowNumbers {
  const ForwardParams& params;
  int batch;
  int query;
  int head;

  SPANATTN_DEVICE Lse held_lse() const { return {*in(params.lse), held(params.lse_residual)}; }
  SPANATTN_DEVICE float held_excess() const { return held(params.weight_excess); }

  SPANATTN_DEVICE void store(Lse lse, float excess) const {
    *in(params.lse) = lse.rounded;
    if (params.lse_residual.data != nullptr) *in(params.lse_residual) = lse.residual;
    if (params.weight_excess.data != nullptr) *in(params.weight_excess) = excess;
  }

  SPANATTN_DEVICE void store(const RowTotals& totals, int row) const {
    store(totals.lse(row, params.scale), totals.excess[row]);
    if (params.lse_parts.data == nullptr) return;
    in(params.lse_parts)[0] = totals.peak[row];
    in(params.lse_parts)[params.lse_parts.element_stride] = totals.log_sum[row];
  }

 private:
  SPANATTN_DEVICE float* in(const TokenTensor& tensor) const {
    return static_cast<float*>(tensor.data) + tensor.offset(batch, query, head);
  }
  SPANATTN_DEVICE float held(const TokenTensor& tensor) const { return tensor.data == nullptr ? 0 : *in(tensor); }
};

}  // namespace spanattn::cuda

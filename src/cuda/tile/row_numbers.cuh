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

  SPANATTN_DEVICE Lse held_lse() const { return {*in(kLse), held(kLseResidual)}; }
  SPANATTN_DEVICE float held_excess() const { return held(kWeightExcess); }

  SPANATTN_DEVICE void store(Lse lse, float excess) const {
    *in(kLse) = lse.rounded;
    if (params.has(kLseResidual)) *in(kLseResidual) = lse.residual;
    if (params.has(kWeightExcess)) *in(kWeightExcess) = excess;
  }

  SPANATTN_DEVICE void store(const RowTotals& totals, int row) const {
    store(totals.lse(row, params.scale), totals.excess[row]);
    if (!params.has(kLseParts)) return;
    in(kLseParts)[0] = totals.peak[row];
    in(kLseParts)[params.numbers[kLseParts].element_stride] = totals.log_sum[row];
  }

  // One result of this row and of the row eight below it, as far as they are among the next `rows`. It has no branch,
  // so that each lane can take another.
  SPANATTN_DEVICE void store_both(RowResult result, const RowTotals& totals, int rows) const {
    const TokenTensor& tensor = params.numbers[result];
    float* to = in(result);
    if (!params.has(result)) rows = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row, to += 8 * tensor.token_stride) {
      auto [own, residual] = totals.lse(row, params.scale);
      ptx::pin(residual);  // or the lane that wants it would branch off to compute it
      const float peak = totals.peak[row];
      const float log_sum = totals.log_sum[row];
      const float excess = totals.excess[row];
      if (result == kLseParts) own = peak;
      if (result == kWeightExcess) own = excess;
      if (result == kLseResidual) own = residual;
      if (8 * row < rows) *to = own;
      if (8 * row < rows && result == kLseParts) to[tensor.element_stride] = log_sum;
    }
  }

 private:
  SPANATTN_DEVICE float* in(RowResult result) const {
    const TokenTensor& tensor = params.numbers[result];
    return static_cast<float*>(tensor.data) + tensor.offset(batch, query, head);
  }
  SPANATTN_DEVICE float held(RowResult result) const { return params.has(result) ? *in(result) : 0; }
};

}  // namespace spanattn::cuda

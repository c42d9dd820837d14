// The backward pass's scratch for each query, and the passes before and after its main kernel.
#pragma once

#include "core/problem.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// P = exp2((q.k - peak) * scale * log2(e) - offset), and dS = P (dP - delta).
struct alignas(16) RowStatistics {
  float offset;
  float delta;
  float peak;  // 0 but for scores too large for an lse in one float
};

// Both arrays are [batch, heads, queries].
struct QueryRows {
  QueryRows(const TokenTensor& q, int width, Arena& workspace)
      : statistics(workspace.take<RowStatistics>(q.vectors())),
        dq_sums(workspace.take<float>(q.vectors() * width)),
        heads(q.heads),
        queries(q.tokens),
        width(width) {}

  [[nodiscard]] SPANATTN_HD int64_t index(int batch, int head, int query) const {
    return (int64_t{batch} * heads + head) * queries + query;
  }

  RowStatistics* statistics;
  // `width` floats a row, not yet scaled. Of each 16, position 4t + 2h + e holds column 8h + 2t + e: the four that a
  // thread of a tensor-core fragment has lie together, and are added with one instruction.
  float* dq_sums;
  int heads;
  int queries;
  int width;  // 64 or 128
};

// Writes the statistics and clears the sums. The tensors are 16-bit, and as cuda::readable() and writable() give them.
void prepare_rows(const Problem& problem, const TokenTensor& out, const TokenTensor& dout, const QueryRows& rows);
void finish_dq(const Problem& problem, const QueryRows& rows, const TokenTensor& dq);

}  // namespace spanattn::cuda

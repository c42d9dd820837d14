// The backward pass's scratch for each query, and the passes before and after its main kernel.
#pragma once

#include "core/problem.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// P = exp2((q.k - peak) * scale * log2(e) - offset), and dS = P (dP - delta).
struct alignas(16) RowStatistics {
  float offset;  // infinite for a query that saw no key
  float delta;
  float peak;  // 0 but for scores too large for an lse in one float
};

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

  // `half` of the columns, as each of two warpgroups has; the next query's follow at once.
  [[nodiscard]] SPANATTN_HD float* dq_sums_of(int batch, int head, int query, int half) const {
    return dq_sums + index(batch, head, 0) * width + (int64_t{half} * queries + query) * (width / 2);
  }

  // Where a half row's n-th 16 columns start. Odd queries swap neighbours, so that two rows fill different banks of
  // shared memory. Among the 16, position 4t + 2h + e holds column 8h + 2t + e: a thread's four lie together.
  SPANATTN_HD static int sixteen_at(int n, int query) { return 16 * (n ^ (query & 1)); }

  RowStatistics* statistics;  // [batch, heads, queries]
  float* dq_sums;             // not yet scaled
  int heads;
  int queries;
  int width;  // 64 or 128
};

// Writes the statistics and clears the sums. The tensors are 16-bit, and as cuda::readable() and writable() give them.
void prepare_rows(const Problem& problem, const TokenTensor& out, const TokenTensor& dout, const QueryRows& rows);
void finish_dq(const Problem& problem, const QueryRows& rows, const TokenTensor& dq);

}  // namespace spanattn::cuda

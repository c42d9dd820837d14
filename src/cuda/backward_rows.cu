#include "cuda/backward_rows.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <numbers>

#include "cuda/common/teams.cuh"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8;  // the 16-bit values of a thread: 16 bytes

template <class Value>
struct alignas(16) Chunk {
  Value values[kChunk];
};

// threadIdx.x is a chunk of a row, and the rest of the grid counts rows in the order of q.
struct Position {
  SPANATTN_DEVICE explicit Position(const QueryRows& rows) {
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    const int64_t token = row / rows.heads;
    head = static_cast<int>(row - token * rows.heads);
    batch = static_cast<int>(static_cast<uint32_t>(token) / rows.queries);
    query = static_cast<int>(static_cast<uint32_t>(token) % rows.queries);
  }

  template <class Value>
  SPANATTN_DEVICE Value* in(const TokenTensor& tensor) const {
    return static_cast<Value*>(tensor.data) + tensor.offset(batch, query, head);
  }

  int batch, query, head;
  int column = static_cast<int>(threadIdx.x) * kChunk;
};

struct Sources {
  TokenTensor out, dout, lse, lse_parts, dlse;
  float sign;
};

template <class Value>
SPANATTN_DEVICE float partial_dot(const Value* a, const Value* b, int count) {
  float sum = 0;
  if (count >= kChunk) {
    const auto left = *reinterpret_cast<const Chunk<Value>*>(a);
    const auto right = *reinterpret_cast<const Chunk<Value>*>(b);
#pragma unroll
    for (int n = 0; n < kChunk; ++n) sum += static_cast<float>(left.values[n]) * static_cast<float>(right.values[n]);
  } else {
    for (int n = 0; n < count; ++n) sum += static_cast<float>(a[n]) * static_cast<float>(b[n]);
  }
  return sum;
}

template <class Value>
__global__ void write_statistics(Sources from, QueryRows rows) {
  const Position at(rows);
  const bool exists = at.batch < from.out.batch;
  float delta = exists ? partial_dot(at.in<Value>(from.out) + at.column, at.in<Value>(from.dout) + at.column,
                                     from.out.size - at.column)
                       : 0;
  for (int distance = static_cast<int>(blockDim.x / 2); distance > 0; distance /= 2)
    delta += __shfl_xor_sync(kAllLanes, delta, distance);
  if (!exists) return;

  const int64_t index = rows.index(at.batch, at.head, at.query);
  for (int half = 0; half < 2; ++half)
    reinterpret_cast<float4*>(rows.dq_sums_of(at.batch, at.head, at.query, half))[threadIdx.x] = {};
  if (at.column != 0) return;
  RowStatistics row{.delta = from.dlse.data == nullptr ? delta : delta - *at.in<float>(from.dlse)};
  if (from.lse_parts.data == nullptr) {
    row.offset = *at.in<float>(from.lse) * std::numbers::log2e_v<float>;
  } else {
    row.peak = from.sign * at.in<float>(from.lse_parts)[0];
    row.offset = at.in<float>(from.lse_parts)[from.lse_parts.element_stride];
  }
  // A row that saw no key has no gradient, whatever came for it.
  rows.statistics[index] = row.offset == -INFINITY ? RowStatistics{.offset = INFINITY} : row;
}

template <class Value>
__global__ void write_dq(QueryRows rows, TokenTensor dq, float scale) {
  const Position at(rows);
  if (at.batch >= dq.batch || at.column >= dq.size) return;
  const int half = at.column < rows.width / 2 ? 0 : 1;
  const float* sixteen = rows.dq_sums_of(at.batch, at.head, at.query, half) +
                         QueryRows::sixteen_at((at.column - half * rows.width / 2) / 16, at.query);
  Chunk<Value> chunk;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const float2 pair = reinterpret_cast<const float2*>(sixteen)[2 * t + threadIdx.x % 2];
    chunk.values[2 * t] = Value(pair.x * scale);
    chunk.values[2 * t + 1] = Value(pair.y * scale);
  }
  *reinterpret_cast<Chunk<Value>*>(at.in<Value>(dq) + at.column) = chunk;
}

template <class... Arguments>
void launch_over_rows(void (*kernel)(Arguments...), const Problem& problem, const QueryRows& rows,
                      Arguments... arguments) {
  const dim3 block(rows.width / kChunk, kThreads / (rows.width / kChunk));
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(problem.q.vectors(), block.y));
  if (blocks == 0) return;
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(problem.stream)>>>(arguments...);
  check(cudaGetLastError(), "launching a pass over the queries");
}

}  // namespace

void prepare_rows(const Problem& problem, const TokenTensor& out, const TokenTensor& dout, const QueryRows& rows) {
  launch_over_rows(out.dtype == SPANATTN_BFLOAT16 ? write_statistics<nv_bfloat16> : write_statistics<nv_half>, problem,
                   rows, Sources{out, dout, problem.lse, problem.lse_parts, problem.dlse, problem.scale.sign}, rows);
}

void finish_dq(const Problem& problem, const QueryRows& rows, const TokenTensor& dq) {
  launch_over_rows(dq.dtype == SPANATTN_BFLOAT16 ? write_dq<nv_bfloat16> : write_dq<nv_half>, problem, rows, rows, dq,
                   problem.scale.with_sign());
}

}  // namespace spanattn::cuda

#include "cuda/backward_rows.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cub/block/block_reduce.cuh>

#include <bit>
#include <cmath>
#include <numbers>

#include "cuda/common/teams.cuh"
#include "cuda/runtime.hpp"

namespace spanattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSinkThreads = 1024;
constexpr int kChunk = 8;  // the columns of a thread

template <class Value>
struct alignas(16) Chunk {
  static constexpr int kCount = 16 / sizeof(Value);
  Value values[kCount];
};

// threadIdx.x is a chunk of a row, and the rest of the grid counts rows in the order of q, or else of the sums.
struct Position {
  SPANATTN_DEVICE explicit Position(const QueryRows& rows, bool queries_first = false) {
    if (queries_first) {
      const int64_t vector = row / rows.queries;
      query = static_cast<int>(row - vector * rows.queries);
      batch = static_cast<int>(vector / rows.heads);
      head = static_cast<int>(vector % rows.heads);
      return;
    }
    const int64_t token = row / rows.heads;
    head = static_cast<int>(row - token * rows.heads);
    batch = static_cast<int>(static_cast<uint32_t>(token) / rows.queries);
    query = static_cast<int>(static_cast<uint32_t>(token) % rows.queries);
  }

  template <class Value>
  SPANATTN_DEVICE Value* in(const TokenTensor& tensor) const {
    return static_cast<Value*>(tensor.data) + tensor.offset(batch, query, head);
  }

  int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int batch, query, head;
  int column = static_cast<int>(threadIdx.x) * kChunk;
};

struct Sources {
  TokenTensor out, dout, lse, lse_parts, dlse;
  PeakFactor peak_factor;
  float binades, unit;  // of the probabilities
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

  // Any one-to-one way from rows to sums will do for clearing them.
  auto* sums = reinterpret_cast<float4*>(rows.dq_sums + at.row * rows.width);
  for (int n = static_cast<int>(threadIdx.x); n < rows.width / 4; n += static_cast<int>(blockDim.x)) sums[n] = {};
  if (at.column != 0) return;
  RowStatistics row{.delta = from.unit * (from.dlse.data == nullptr ? delta : delta - *at.in<float>(from.dlse))};
  if (from.lse_parts.data == nullptr) {
    row.offset = *at.in<float>(from.lse) * std::numbers::log2e_v<float>;
  } else {
    const bool is_scaled = from.peak_factor.unless == nullptr || *from.peak_factor.unless == 0;
    row.peak = (is_scaled ? from.peak_factor.value : 1) * at.in<float>(from.lse_parts)[0];
    row.offset = at.in<float>(from.lse_parts)[from.lse_parts.element_stride];
  }
  row.offset -= from.binades;
  // A row that saw no key has no gradient, whatever came for it.
  rows.statistics[rows.index(at.batch, at.head, at.query)] =
      row.offset == -INFINITY ? RowStatistics{.offset = INFINITY} : row;
}

SPANATTN_DEVICE void read_sums(const QueryRows& rows, const Position& at, float (&sums)[kChunk]) {
  if (rows.layout == DqLayout::kFours) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto four = *reinterpret_cast<const Chunk<float>*>(
          rows.dq_four(rows.index(at.batch, at.head, 0), at.query, at.column + n));
#pragma unroll
      for (int m = 0; m < 4; ++m) sums[2 * m + n] = four.values[m];
    }
    return;
  }
  const float* sixteen = rows.layout == DqLayout::kSixteens ? rows.dq_slab<16>(at.batch, at.head, at.query, at.column)
                                                            : rows.dq_slab(at.batch, at.head, at.query, at.column) +
                                                                  QueryRows::sixteen_at(at.column / 16 % 2, at.query);
#pragma unroll
  for (int n = 0; n < kChunk; n += 2) {
    const auto pair = *reinterpret_cast<const float2*>(sixteen + position_among_sixteen(at.column % 16 + n));
    sums[n] = pair.x;
    sums[n + 1] = pair.y;
  }
}

template <class Value>
__global__ void write_dq(QueryRows rows, TokenTensor dq, float scale, bool accumulates) {
  const Position at(rows, /*queries_first=*/rows.layout == DqLayout::kFours);
  if (at.batch >= dq.batch || at.column >= dq.size) return;
  float sums[kChunk];
  read_sums(rows, at, sums);
  auto* chunks = reinterpret_cast<Chunk<Value>*>(at.in<Value>(dq) + at.column);
  constexpr int kCount = Chunk<Value>::kCount;
#pragma unroll
  for (int first = 0; first < kChunk && at.column + first < dq.size; first += kCount) {
    Chunk<Value> chunk = accumulates ? chunks[first / kCount] : Chunk<Value>{};
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      chunk.values[n] = Value(static_cast<float>(chunk.values[n]) + scale * sums[first + n]);
    chunks[first / kCount] = chunk;
  }
}

// A block a sink. Its probability in each row is exp(sink - lse), and its value, and so its dP, is zero.
__global__ void sum_dsinks(HeadTable sinks, TokenTensor lse, QueryRows rows, float unit, float* dsinks,
                           bool accumulates) {
  const auto head = static_cast<int>(blockIdx.x % rows.heads);
  const float sink = sinks.at(static_cast<int>(blockIdx.x / rows.heads), head);
  float sum = 0;
  const auto tokens = static_cast<uint32_t>(lse.batch * lse.tokens);
  for (uint32_t token = threadIdx.x; token < tokens; token += kSinkThreads) {
    const auto batch = static_cast<int>(token / rows.queries);
    const auto query = static_cast<int>(token % rows.queries);
    const RowStatistics row = rows.statistics[rows.index(batch, head, query)];
    const float total = static_cast<const float*>(lse.data)[lse.offset(batch, query, head)];
    if (row.offset != INFINITY) sum -= expf(sink - total) * row.delta;
  }
  using Reduce = cub::BlockReduce<float, kSinkThreads>;
  __shared__ Reduce::TempStorage storage;
  sum = Reduce(storage).Sum(sum) / unit;
  if (threadIdx.x == 0) dsinks[blockIdx.x] = accumulates ? dsinks[blockIdx.x] + sum : sum;
}

template <class... Arguments>
void launch_over_rows(void (*kernel)(Arguments...), const Problem& problem, const QueryRows& rows,
                      Arguments... arguments) {
  const unsigned chunks = std::bit_ceil(static_cast<unsigned>(rows.width / kChunk));
  const dim3 block(chunks, kThreads / chunks);
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(problem.q.vectors(), block.y));
  if (blocks == 0) return;
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(problem.stream)>>>(arguments...);
  check(cudaGetLastError(), "launching a pass over the queries");
}

}  // namespace

void prepare_rows(const Problem& problem, const TokenTensor& out, const TokenTensor& dout, PeakFactor peak_factor,
                  const QueryRows& rows) {
  launch_over_rows(out.dtype == SPANATTN_BFLOAT16 ? write_statistics<nv_bfloat16> : write_statistics<nv_half>, problem,
                   rows,
                   Sources{out, dout, problem.lse, problem.lse_parts, problem.dlse, peak_factor,
                           static_cast<float>(probability_binades(out.dtype)), probability_unit(out.dtype)},
                   rows);
}

void finish_dq(const Problem& problem, const QueryRows& rows, const TokenTensor& dq) {
  const auto kernel = dq.dtype == SPANATTN_FLOAT32    ? write_dq<float>
                      : dq.dtype == SPANATTN_BFLOAT16 ? write_dq<nv_bfloat16>
                                                      : write_dq<nv_half>;
  launch_over_rows(kernel, problem, rows, rows, dq, problem.scale.with_sign(), problem.accumulates);
}

void write_dsinks(const Problem& problem, const QueryRows& rows) {
  const HeadTable& sinks = problem.options.sinks;
  const auto blocks = static_cast<unsigned>(int64_t{sinks.rows} * rows.heads);
  if (problem.dsinks == nullptr || blocks == 0) return;
  sum_dsinks<<<blocks, kSinkThreads, 0, static_cast<cudaStream_t>(problem.stream)>>>(
      sinks, problem.lse, rows, probability_unit(problem.q.dtype), problem.dsinks, problem.accumulates);
  check(cudaGetLastError(), "launching the sum of the sinks' gradients");
}

}  // namespace spanattn::cuda

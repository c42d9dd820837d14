#include "cuda/support/backward_rows.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cub/block/block_reduce.cuh>

#include <bit>
#include <cmath>
#include <numbers>
#include <type_traits>

#include "core/dtypes.hpp"
#include "core/residuals.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/tile/teams.cuh"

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

  // 0 if the call lacks the tensor.
  SPANATTN_DEVICE float number_in(const TokenTensor& tensor) const {
    return tensor.data == nullptr ? 0 : *in<float>(tensor);
  }

  int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int batch, query, head;
  int column = static_cast<int>(threadIdx.x) * kChunk;
};

struct Sources {
  TokenTensor out, out_residual, weight_excess, dout, lse, lse_parts, lse_residual, dlse;
  PeakFactor peak_factor;
  float binades, unit;  // of the probabilities
};

// The thread's share of the row's dout . out.
template <class Value>
SPANATTN_DEVICE float partial_dot(const Sources& from, const Position& at) {
  constexpr int kDtype = std::is_same_v<Value, nv_bfloat16> ? SPANATTN_BFLOAT16 : SPANATTN_FLOAT16;
  struct alignas(kChunk) Residuals {
    int8_t values[kChunk];
  };
  const Value* out = at.in<Value>(from.out) + at.column;
  const Value* dout = at.in<Value>(from.dout) + at.column;
  const bool has_residuals = from.out_residual.data != nullptr;
  const auto residuals = [&] { return at.in<int8_t>(from.out_residual) + at.column; };
  const int count = from.out.size - at.column;
  float sum = 0;
  const auto add = [&](Value coarse, int residual, Value gradient) {
    sum += with_residual(static_cast<float>(coarse), residual, kDtype) * static_cast<float>(gradient);
  };
  if (count >= kChunk) {
    const auto left = *reinterpret_cast<const Chunk<Value>*>(out);
    const auto right = *reinterpret_cast<const Chunk<Value>*>(dout);
    const Residuals lost = has_residuals ? *reinterpret_cast<const Residuals*>(residuals()) : Residuals{};
#pragma unroll
    for (int n = 0; n < kChunk; ++n) add(left.values[n], lost.values[n], right.values[n]);
  } else {
    for (int n = 0; n < count; ++n) add(out[n], has_residuals ? residuals()[n] : 0, dout[n]);
  }
  return sum;
}

// All but the delta.
SPANATTN_DEVICE RowStatistics reference_of(const Sources& from, const Position& at) {
  constexpr float kLargestLse = 512;  // whose rounding is far below that of a 16-bit probability
  const bool is_one = from.peak_factor.unless != nullptr && *from.peak_factor.unless != 0;
  if (from.lse_parts.data != nullptr) {
    const float* parts = at.in<float>(from.lse_parts);
    return {.offset = parts[from.lse_parts.element_stride],
            .peak = (is_one ? 1 : from.peak_factor.of_saved) * parts[0]};
  }
  const float lse = *at.in<float>(from.lse);
  const float to_score = is_one ? 1 : from.peak_factor.to_score;
  const float quotient = lse / to_score;
  const float peak = fabsf(lse) > kLargestLse && isfinite(quotient) ? quotient : 0;
  return {.offset = (fmaf(-peak, to_score, lse) + at.number_in(from.lse_residual)) * std::numbers::log2e_v<float>,
          .peak = peak};
}

template <class Value>
__global__ void write_statistics(const __grid_constant__ Sources from, QueryRows rows) {
  const Position at(rows);
  const bool exists = at.batch < from.out.batch;
  float delta = exists ? partial_dot<Value>(from, at) : 0;
  for (int distance = static_cast<int>(blockDim.x / 2); distance > 0; distance /= 2)
    delta += __shfl_xor_sync(kAllLanes, delta, distance);
  if (!exists) return;

  // Any one-to-one way from rows to sums will do for clearing them.
  auto* sums = reinterpret_cast<float4*>(rows.dq_sums + at.row * rows.width);
  for (int n = static_cast<int>(threadIdx.x); n < rows.width / 4; n += static_cast<int>(blockDim.x)) sums[n] = {};
  if (at.column != 0) return;
  RowStatistics row = reference_of(from, at);
  row.excess = at.number_in(from.weight_excess);
  row.delta = from.unit * (delta / (1 + row.excess) - at.number_in(from.dlse));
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

void prepare_rows(const Problem& problem, const TokenTensor& out, const TokenTensor& out_residual,
                  const TokenTensor& dout, PeakFactor peak_factor, const QueryRows& rows) {
  const auto kernel = for_dtype<decltype(&write_statistics<nv_half>)>(
      out.dtype, {{SPANATTN_BFLOAT16, write_statistics<nv_bfloat16>}, {SPANATTN_FLOAT16, write_statistics<nv_half>}});
  launch_over_rows(kernel, problem, rows,
                   Sources{out, out_residual, problem.weight_excess, dout, problem.lse, problem.lse_parts,
                           problem.lse_residual, problem.dlse, peak_factor,
                           static_cast<float>(probability_binades(out.dtype)), probability_unit(out.dtype)},
                   rows);
}

void finish_dq(const Problem& problem, const QueryRows& rows, const TokenTensor& dq) {
  const auto kernel = for_dtype<decltype(&write_dq<float>)>(dq.dtype, {{SPANATTN_FLOAT32, write_dq<float>},
                                                                       {SPANATTN_BFLOAT16, write_dq<nv_bfloat16>},
                                                                       {SPANATTN_FLOAT16, write_dq<nv_half>}});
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

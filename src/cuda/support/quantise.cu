// Three launches: each chunk's sums, each sequence's statistics, and each tile's record. No sum's order depends on the
// rest of the batch. A value that is not finite reaches a mean, and from there the results.
#include "cuda/support/quantise.hpp"

#include <cfloat>

#include "core/dtypes.hpp"
#include "cuda/host/grid.hpp"
#include "cuda/tile/quantising.cuh"

namespace spanattn::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStatisticsThreads = 1024;

struct Params {
  TokenTensor k, v;
  plan::Plan plan;
  QuantisedKeys quantised;
};

// A block's head and piece. Heads come first, so that neighbouring blocks read neighbouring memory.
SPANATTN_DEVICE int own_head(const Params& params) { return static_cast<int>(blockIdx.x % params.quantised.heads); }
SPANATTN_DEVICE int own_number(const Params& params, unsigned block = blockIdx.x) {
  return static_cast<int>(block / params.quantised.heads);
}

// A thread's few channels of one head's keys. Those beyond the head size are zeros.
template <class Words>
class Channels {
 public:
  SPANATTN_DEVICE Channels(const TokenTensor& tensor, int batch, int head, int first)
      : data_(static_cast<const uint16_t*>(tensor.data) + tensor.offset(batch, 0, head) + first),
        stride_(tensor.token_stride),
        exist_(first < tensor.size) {}

  SPANATTN_DEVICE Words of(int key, bool has_key = true) const {
    return exist_ && has_key ? __ldg(reinterpret_cast<const Words*>(data_ + key * stride_)) : Words{};
  }

 private:
  const uint16_t* data_;
  int64_t stride_;
  bool exist_;
};

SPANATTN_DEVICE ChannelSums no_sums() { return {0, 0, FLT_MAX, -FLT_MAX}; }

SPANATTN_DEVICE ChannelSums joined(ChannelSums a, ChannelSums b) {
  return {a.key_sum + b.key_sum, a.value_sum + b.value_sum, fminf(a.lowest_value, b.lowest_value),
          fmaxf(a.highest_value, b.highest_value)};
}

template <int kSlices, int kHeadSize>
SPANATTN_DEVICE ChannelSums joined(const ChannelSums (&slices)[kSlices][kHeadSize], int channel) {
  ChannelSums sums = no_sums();
  for (const auto& slice : slices) sums = joined(sums, slice[channel]);
  return sums;
}

template <Element kElement, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 2) sum_chunks(const __grid_constant__ Params params) {
  constexpr int kLanes = kHeadSize / 8;  // for each key
  constexpr int kSlices = kThreads / kLanes;
  constexpr int kInFlight = 4;
  __shared__ ChannelSums slices[kSlices][kHeadSize];
  ptx::await_previous_kernel();
  const auto [sequence, keys] = QuantisedKeys::Chunks::at(params.plan, own_number(params));
  if (keys.empty()) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int channel = thread % kLanes * 8;
  const Channels<uint4> k(params.k, sequence.batch, own_head(params), channel);
  const Channels<uint4> v(params.v, sequence.batch, own_head(params), channel);

  ChannelSums sums[8];
  for (ChannelSums& own : sums) own = no_sums();
  for (int first = thread / kLanes; first < keys.size(); first += kInFlight * kSlices) {
    uint4 words[kInFlight][2];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int key = keys.begin + lesser(first + n * kSlices, keys.size() - 1);
      words[n][0] = k.of(key);
      words[n][1] = v.of(key);
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * kSlices >= keys.size()) break;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float value = element_at<kElement>(words[n][1], e);
        sums[e] = joined(sums[e], {element_at<kElement>(words[n][0], e), value, value, value});
      }
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) slices[thread / kLanes][e * kLanes + thread % kLanes] = sums[e];
  __syncthreads();
  if (thread >= kHeadSize) return;
  params.quantised.sums_of(own_head(params), own_number(params))[channel + thread / kLanes] = joined(slices, thread);
}

template <int kHeadSize>
__global__ void __launch_bounds__(kStatisticsThreads) find_statistics(const __grid_constant__ Params params) {
  using Chunks = QuantisedKeys::Chunks;
  constexpr int kSlices = kStatisticsThreads / kHeadSize;
  __shared__ ChannelSums slices[kSlices][kHeadSize];
  ptx::await_previous_kernel();
  const plan::Sequence sequence = Chunks::sequence_at(params.plan, own_number(params));
  const int channel = static_cast<int>(threadIdx.x % kHeadSize);
  const int slice = static_cast<int>(threadIdx.x / kHeadSize);
  const ChannelSums* chunks = params.quantised.sums_of(own_head(params), Chunks::first_of(params.plan.batch, sequence));
  ChannelSums sums = no_sums();
#pragma unroll 4
  for (int n = slice; n < ceil_div(sequence.keys.size(), Chunks::kSize); n += kSlices)
    sums = joined(sums, chunks[int64_t{n} * kHeadSize + channel]);
  slices[slice][channel] = sums;
  __syncthreads();
  if (slice > 0 || sequence.keys.empty()) return;

  sums = joined(slices, channel);
  const auto count = static_cast<float>(sequence.keys.size());
  // Taking out a small mean gains nothing, and would make opposite values round differently: a bias that no length
  // averages away.
  const float true_mean = sums.value_sum / count;
  const float value_mean = fabsf(true_mean) < (sums.highest_value - sums.lowest_value) / 128 ? 0 : true_mean;
  const float reach = fmaxf(sums.highest_value - value_mean, value_mean - sums.lowest_value);
  ChannelStatistics<kHeadSize>& statistics = *params.quantised.statistics<kHeadSize>(own_head(params), sequence.index);
  statistics.key_means[channel] = sums.key_sum / count;
  statistics.value_means[channel] = value_mean;
  statistics.value_scales[channel] = scale_for(reach, kLargestE4m3);
}

template <Element kElement, int kHeadSize>
class TileQuantiser {
 public:
  SPANATTN_DEVICE TileQuantiser(const Params& params, int tile, const QuantisedKeys::Tiles::Piece& piece)
      : params_(params),
        batch_(piece.sequence.batch),
        empty_columns_(kRecordKeys - piece.keys.size()),
        key_of_column_0_(piece.keys.begin - empty_columns_),
        statistics_(*params.quantised.statistics<kHeadSize>(own_head(params), piece.sequence.index)),
        record_(*params.quantised.record<kHeadSize>(own_head(params), tile)) {}

  // Two warps have the columns of each scale.
  SPANATTN_DEVICE void write_keys() const {
    constexpr int kLanes = kHeadSize / 8;  // for each key
    constexpr int kRounds = kRecordKeys * kLanes / kThreads;
    __shared__ float reaches[kWarps];
    const int channel = lane_ % kLanes * 8;
    const auto column_in = [&](int round) {
      const int n = (round * kWarpSize + lane_) / kLanes;
      return warp_ / 4 * 64 + n / 2 * 8 + warp_ % 4 * 2 + n % 2;
    };
    const Channels<uint4> k(params_.k, batch_, own_head(params_), channel);
    uint4 words[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) words[round] = column_of(k, column_in(round));
    float means[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) means[e] = statistics_.key_means[channel + e];
    const auto centred = [&](int round, int e) { return element_at<kElement>(words[round], e) - means[e]; };

    float reach = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (column_in(round) < empty_columns_) continue;
#pragma unroll
      for (int e = 0; e < 8; ++e) reach = fmaxf(reach, fabsf(centred(round, e)));
    }
    reach = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(reach)));
    if (lane_ == 0) reaches[warp_] = reach;
    __syncthreads();
    const float scale = scale_for(fmaxf(reach, reaches[warp_ ^ 4]), kLargestInt8);
    if (lane_ == 0 && warp_ < 4) record_.key_scales[lane_of_column(column_in(0))] = scale;

    // Empty columns get any bytes: their scores are replaced.
    const float inverse = 1 / scale;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = centred(round, e);
      *reinterpret_cast<uint2*>(record_.k + swizzled_offset<kHeadSize>(column_in(round), channel)) = {
          ptx::pack_int8(values, inverse), ptx::pack_int8(values + 4, inverse)};
    }
  }

  // A warp has 16 columns, and transposes them through shared memory.
  SPANATTN_DEVICE void write_values() const {
    constexpr int kChannels = kHeadSize / kWarpSize;  // of a lane
    using Words = std::conditional_t<kChannels == 4, uint2, uint32_t>;
    __shared__ uint4 transposed[kHeadSize * kRecordKeys / 16];
    const Channels<Words> v(params_.v, batch_, own_head(params_), kChannels * lane_);
    Words words[16];
#pragma unroll
    for (int n = 0; n < 16; ++n) words[n] = column_of(v, 16 * warp_ + n);

    // Empty columns get finite bytes, which a weight of zero cancels.
#pragma unroll
    for (int e = 0; e < kChannels; ++e) {
      const int channel = kChannels * lane_ + e;
      const float mean = statistics_.value_means[channel];
      const float inverse = 1 / statistics_.value_scales[channel];
      const auto scaled = [&](int n) { return (element_at<kElement>(words[column_at_byte(n)], e) - mean) * inverse; };
      const auto four = [&](int n) { return ptx::pack_e4m3({scaled(n), scaled(n + 1), scaled(n + 2), scaled(n + 3)}); };
      transposed[swizzled_offset<kRecordKeys>(channel, 16 * warp_) / 16] = {four(0), four(4), four(8), four(12)};
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kHeadSize * kRecordKeys / 16; n += kThreads)
      reinterpret_cast<uint4*>(record_.v)[n + threadIdx.x] = transposed[n + threadIdx.x];
  }

 private:
  template <class Words>
  SPANATTN_DEVICE Words column_of(const Channels<Words>& channels, int column) const {
    return channels.of(key_of_column_0_ + column, column >= empty_columns_);
  }

  const Params& params_;
  int lane_ = WarpTeam::member();
  int warp_ = static_cast<int>(threadIdx.x / kWarpSize);
  int batch_;
  int empty_columns_;
  int key_of_column_0_;
  const ChannelStatistics<kHeadSize>& statistics_;
  QuantisedRecord<kHeadSize>& record_;
};

template <Element kElement, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 3) write_records(const __grid_constant__ Params params) {
  ptx::await_previous_kernel();
  // From the end, which the first pass has left in the cache.
  const int tile = own_number(params, gridDim.x - 1 - blockIdx.x);
  const auto piece = QuantisedKeys::Tiles::at(params.plan, tile);
  if (piece.keys.empty()) return;
  const TileQuantiser<kElement, kHeadSize> quantiser(params, tile, piece);
  quantiser.write_keys();
  if (params.quantised.has_values) quantiser.write_values();
}

template <Element kElement, int kHeadSize>
void launch_all(const Problem& problem, const Params& params) {
  const auto launch = [&](void (*function)(Params), int count, int threads) {
    const Grid grid{.problem = problem,
                    .function = reinterpret_cast<const void*>(function),
                    .clusters = count * params.quantised.heads,
                    .threads = threads,
                    .starts_early = true};
    if (grid.clusters > 0) grid.launch(&params);
  };
  launch(sum_chunks<kElement, kHeadSize>, params.quantised.chunks, kThreads);
  launch(find_statistics<kHeadSize>, params.quantised.sequences, kStatisticsThreads);
  launch(write_records<kElement, kHeadSize>, params.quantised.tiles, kThreads);
}

}  // namespace

void quantise(const Problem& problem, const plan::Plan& plan, const TokenTensor& k, const TokenTensor& v,
              const QuantisedKeys& quantised) {
  using enum Element;
  const bool is_narrow = quantised.head_size == 64;
  const auto launch = for_dtype<void (*)(const Problem&, const Params&)>(
      k.dtype, {{SPANATTN_BFLOAT16, is_narrow ? launch_all<kBfloat16, 64> : launch_all<kBfloat16, 128>},
                {SPANATTN_FLOAT16, is_narrow ? launch_all<kFloat16, 64> : launch_all<kFloat16, 128>}});
  launch(problem, {k, quantised.has_values ? v : TokenTensor{}, plan, quantised});
}

}  // namespace spanattn::cuda

// An 8-bit kernel's shared memory, and the copies that fill it.
#pragma once

#include "cuda/kernels/sm80_eight_bit/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/sm80_jobs.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const EightBitConfig& kConfig>
struct EightBitTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr bool kHasFp8 = kConfig.has_fp8;
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kResidents = kConfig.residents;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr int kTileQueries = kConfig.row().tile.queries;
  // With 16-bit values a step takes half a tile, for want of shared memory and registers.
  static constexpr int kStepKeys = kHasFp8 ? cuda::kRecordKeys : cuda::kRecordKeys / 2;
  static constexpr int kStepsATile = cuda::kRecordKeys / kStepKeys;
  using Record = cuda::QuantisedRecord<kConfig.head_size>;
  using Statistics = cuda::ChannelStatistics<kConfig.head_size>;
  using Job = sm80::Job<cuda::kRecordKeys, 2 * plan::kTilesPerWord, /*kIsForward=*/true>;
};

// What one step reads.
template <class T>
struct alignas(128) EightBitStage {
  int8_t k[T::kStepKeys * T::kHeadSize];
  std::conditional_t<T::kHasFp8, decltype(T::Record::v), SwizzledTile<T::kStepKeys, T::kValueSize>> v;
  float key_scales[4];

  // By a whole block. `values` are the tile's in 16 bits.
  SPANATTN_DEVICE void start_load(const typename T::Record& record, int step, TileRows values, int thread) {
    start_copy<T::kThreads, sizeof(k)>(k, record.k + step * sizeof(k), thread);
    if (thread == 0) ptx::copy_chunk(ptx::shared_address(key_scales), record.key_scales);
    if constexpr (T::kHasFp8) {
      start_copy<T::kThreads, sizeof(v)>(v, record.v, thread);
    } else {
      values.origin += step * T::kStepKeys;
      values.rows = {greater(values.rows.begin - step * T::kStepKeys, 0), T::kStepKeys};
      sm80::start_load<T::kThreads>(v, values, thread);
    }
  }
};

// A warp's part of the quantised queries.
struct WarpQueries {
  const int8_t* bytes;
  const float* units;

  SPANATTN_DEVICE cuda::RowValues units_of(int m) const {
    const float* own = units + m * kWarpRows + ptx::lane_afresh() / 4;
    return {own[0], own[8]};
  }
};

template <class T>
struct EightBitShared {
  alignas(128) int8_t q[T::kTileQueries * T::kHeadSize];
  EightBitStage<T> stages[2];
  float mean_scores[T::kTileQueries];  // each query times the keys' mean
  float query_units[T::kTileQueries];  // what an integer score is worth, but for its keys' scale
  typename T::Job job;

  // Of the job's sequence and head.
  const typename T::Record* records;
  const typename T::Statistics* statistics;
  int64_t v_offset;
};

}  // namespace spanattn::sm80

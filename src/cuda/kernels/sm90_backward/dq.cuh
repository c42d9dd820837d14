// dQ's way to its float32 sums. A consumer warpgroup leaves its share of a tile in shared memory, and a warp of the
// producers has the copy engine add it: atomics from registers hold up every other use of shared memory, and the fences
// that a copy needs would stall the consumers.
#pragma once

#include "cuda/kernels/sm90_backward/shared.cuh"
#include "cuda/pipeline/dq_turn.cuh"
#include "cuda/tile/query_stretch.cuh"

namespace spanattn::sm90 {

template <class T>
class DqOutput {
 public:
  using Rows = Accumulator<T::DqColumns::kCount>;

  SPANATTN_DEVICE DqOutput(const BackwardParams& params, BackwardShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // Until the warp's buffers are free, if `tile` is the next to be staged.
  SPANATTN_DEVICE void await_room(uint32_t tile) const { shared_.dq_channels[group()].await_room(tile); }

  SPANATTN_DEVICE bool has_room(uint32_t tile) const { return shared_.dq_channels[group()].has_room(tile); }

  // By a consumer warp, after await_room(). `padding` runs from the query that the tile's first row would be to the
  // first that it holds.
  SPANATTN_DEVICE void stage(const Rows& dq, const plan::WorkItem& item, Interval padding, int lane) const {
    const int query = padding.begin + T::first_dq_row(warp_) + (lane >> 2);
    // Calls `visit(row, its place from the thread's first, quad)`, for sums of so many queries.
    const auto for_each_quad = [&](int slab, int64_t queries, const auto& visit) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float* own = dq.values + 16 * slab + n / 2 * 8 + n % 2 * 2;
        const int64_t sixteen = kIsNarrow ? n / 2 * 16 * queries : cuda::QueryRows::sixteen_at(n / 2, query);
        visit(n % 2 * 8, n % 2 * 8 * T::kSumColumns + sixteen + (lane & 3) * 4, float4{own[0], own[1], own[4], own[5]});
      }
    };
#pragma unroll
    for (int slab = 0; slab < T::kDqSlabs; ++slab) {
      float* staged = shared_.buffers[slab][warp_].dq + (lane >> 2) * T::kSumColumns;
      for_each_quad(slab, kWarpRows,
                    [&](int, int64_t place, float4 quad) { *reinterpret_cast<float4*>(staged + place) = quad; });
    }
    if (T::kDirectSlabs > 0 && params_.dq_marks != nullptr) turn_of(item).await(padding.end);
#pragma unroll
    for (int slab = T::kDqSlabs; slab < T::kDqSlabs + T::kDirectSlabs; ++slab) {
      float* sums = slab_of(item, query, slab * kSlabColumns);
      for_each_quad(slab, params_.rows.queries, [&](int row, int64_t place, float4 quad) {
        ptx::add_if(query + row >= padding.end, sums + place, quad);
      });
    }
    if (warp_ % 4 == 0 && lane == 0) shared_.dq_paddings[group()] = padding;
    __syncwarp();
    shared_.dq_channels[group()].filled[0].arrive_if(lane == 0);
  }

  // The adder's loop, by a whole warp. `warp` is the first of its consumers.
  SPANATTN_DEVICE void add_all() const {
    uint32_t tile = 0;
    for (uint32_t job = 0; shared_.await_job(job); ++job) {
      const plan::WorkItem& item = shared_.job(job).item;
      int left = WarpTeam::uniform(item.tile_count);
      if constexpr (T::kCanWriteDq) {
        const bool is_owner = WarpTeam::any(params_.owners_write_dq && item.sequence.queries.size() <= T::kBlockKeys);
#pragma unroll 1
        for (; is_owner && left > 0; --left) write(tile++, item);
      }
#pragma unroll 1
      for (; left > 0; --left) add(tile++, item);
      if (params_.dq_marks != nullptr) turn_of(item).move_mark(plan::kMaxTokens);
      __syncwarp();
      shared_.job_channel.release(job);
    }
  }

 private:
  static constexpr int kSlabColumns = cuda::QueryRows::kSlabColumns;
  static constexpr bool kIsNarrow = T::kSumColumns < kSlabColumns;

  SPANATTN_DEVICE void add(uint32_t tile, const plan::WorkItem& item) const {
    Channel<1>& channel = shared_.dq_channels[group()];
    channel.await(tile);
    const Interval padding = shared_.dq_paddings[group()];
    if (params_.dq_marks != nullptr) turn_of(item).await(padding.end);
    if (ptx::is_elected()) {
      ptx::fence_async_proxy();
      // Narrow sums are contiguous only within a warp's buffer.
      constexpr int kRows = kIsNarrow ? kWarpRows : kGroupRows;
#pragma unroll 1
      for (int warp = warp_; warp < warp_ + 4; warp += kRows / kWarpRows) copy<kRows>(item, padding, warp);
      ptx::commit_stores();
    }
    await_buffer();
    channel.release(tile);
    if (params_.dq_marks == nullptr) return;
    ptx::await_stores();
    turn_of(item).move_mark(padding.end + 1);
  }

  // In place of adding, where no other block has keys of the sequence. It gives the same bits.
  SPANATTN_DEVICE void write(uint32_t tile, const plan::WorkItem& item) const {
    static_assert(T::kDirectSlabs == 0 && !kIsNarrow);
    Channel<1>& channel = shared_.dq_channels[group()];
    channel.await(tile);
    const Interval padding = shared_.dq_paddings[group()];
    const int first_query = padding.begin + T::first_dq_row(warp_);
    const Interval queries{greater(first_query, padding.end), first_query + kGroupRows};
    const TokenTensor& dq = params_.dq.tensor;
    const int chunks = 4 * T::kDqSlabs;  // of 16 bytes, in a row of the share
#pragma unroll 1
    for (int n = (queries.begin - first_query) * chunks + ptx::lane_afresh(); n < kGroupRows * chunks;
         n += cuda::kWarpSize) {
      const int row = n / chunks;
      const int chunk = n % chunks;
      const float* sixteen = shared_.buffers[chunk / 4][warp_ + row / kWarpRows].dq + row % kWarpRows * kSlabColumns +
                             cuda::QueryRows::sixteen_at(chunk / 2 % 2, first_query + row);
      const auto pair = [&](int m) {
        const float2 sums = reinterpret_cast<const float2*>(sixteen)[2 * m + chunk % 2];
        return ptx::pack<T::kElement>(fmaf(params_.dq.scale, sums.x, 0), fmaf(params_.dq.scale, sums.y, 0));
      };
      const uint4 values{pair(0), pair(1), pair(2), pair(3)};
      const int column = typename T::DqColumns{group()}.column(8 * chunk);
      if (column < dq.size)
        static_cast<uint4*>(dq.data)[(dq.offset(item.sequence.batch, first_query + row, item.head) + column) >> 3] =
            values;
    }
    __syncwarp();
    channel.release(tile);
    if (!queries.empty()) cuda::note_written(params_.rows, item.sequence.batch, item.head, queries);
    __syncwarp();
  }

  // From this warp's first row on.
  template <int kRows>
  SPANATTN_DEVICE void copy(const plan::WorkItem& item, Interval padding, int warp) const {
    constexpr int kRowBytes = T::kSumColumns * sizeof(float);
    const int query = greater(padding.begin + T::first_dq_row(warp), padding.end);
    const int empty_rows = query - padding.begin - T::first_dq_row(warp);
    if (empty_rows >= kRows) return;
#pragma unroll
    for (int column = 0; column < T::kDqSlabs * kSlabColumns; column += T::kSumColumns) {
      const float* staged = shared_.buffers[column / kSlabColumns][warp].dq + column % kSlabColumns * kWarpRows;
      ptx::bulk_add(slab_of(item, query, column), ptx::shared_address(staged) + empty_rows * kRowBytes,
                    (kRows - empty_rows) * kRowBytes);
    }
  }

  // `column` counts in the warpgroup's share.
  SPANATTN_DEVICE float* slab_of(const plan::WorkItem& item, int query, int column) const {
    return params_.rows.dq_slab<T::kSumColumns>(item.sequence.batch, item.head, query,
                                                typename T::DqColumns{group()}.column(column));
  }

  SPANATTN_DEVICE cuda::DqTurn turn_of(const plan::WorkItem& item) const {
    return {params_, item, group(), T::kGroups};
  }
  SPANATTN_DEVICE int group() const { return warp_ >> 2; }

  const BackwardParams& params_;
  BackwardShared<T>& shared_;
  int warp_;
};

}  // namespace spanattn::sm90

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

  // Where no other block has keys of the sequence, dQ is written in place of being added. That gives the same bits.
  SPANATTN_DEVICE bool is_owner(const plan::WorkItem& item) const {
    return WarpTeam::any(params_.owners_write_dq && item.sequence.queries.size() <= T::kBlockKeys);
  }

  // By a consumer warp, after await_room(). `padding` runs from the query that the tile's first row would be to the
  // first that it holds. The slabs that are not staged are added, or if `writes` written.
  SPANATTN_DEVICE void stage(const Rows& dq, const plan::WorkItem& item, Interval padding, int lane,
                             bool writes) const {
    const int query = padding.begin + T::first_dq_row(warp_) + (lane >> 2);
#pragma unroll
    for (int slab = 0; slab < T::kDqSlabs; ++slab) {
      if (is_unused(slab * kSlabColumns)) continue;
      float* staged = shared_.buffers[slab][warp_].dq + (lane >> 2) * T::kSumColumns + (lane & 3) * 4;
      for_each_quad(dq, slab, query, kWarpRows, [&](int row, int64_t place, float4 quad) {
        *reinterpret_cast<float4*>(staged + 8 * row * T::kSumColumns + place) = quad;
      });
    }
    if constexpr (T::kDirectSlabs > 0) {
      writes ? write_direct(dq, item, query, padding.end, lane) : add_direct(dq, item, query, padding.end, lane);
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
      int left = WarpTeam::uniform(item.tile_count) * params_.job_heads;
      const bool writes = is_owner(item);
#pragma unroll 1
      for (; writes && left > 0; --left) write(tile++, item);
#pragma unroll 1
      for (; left > 0; --left) add(tile++, item);
      if (params_.dq_marks != nullptr) turn_of(item).move_mark(plan::kMaxTokens);
      if (T::kHasSidePasses && params_.side && ends_ticket(item)) note_finished(item);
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

  SPANATTN_DEVICE bool ends_ticket(const plan::WorkItem& item) const {
    return params_.ticket_heads.divide(item.head) != params_.ticket_heads.divide(item.head + params_.job_heads);
  }

  SPANATTN_DEVICE void note_finished(const plan::WorkItem& item) const {
    ptx::await_stores();
    __syncwarp();
    if (ptx::is_elected()) T::unit_of(params_, item).note_finished();
  }

  SPANATTN_DEVICE uint32_t rounded(float low, float high) const {
    return ptx::pack<T::kElement>(fmaf(params_.dq.scale, low, 0), fmaf(params_.dq.scale, high, 0));
  }

  // Of one of a query's two sixteens of columns, in a slab of so many queries.
  SPANATTN_DEVICE static int64_t place_of(int sixteen, int query, int64_t queries) {
    return kIsNarrow ? sixteen * 16 * queries : cuda::QueryRows::sixteen_at(sixteen, query);
  }

  // In the next three, `query` is that of the first of the thread's two rows.

  // Calls `visit(row, its sixteen's place in the slab, quad)`, for sums of so many queries.
  template <class Visit>
  SPANATTN_DEVICE static void for_each_quad(const Rows& dq, int slab, int query, int64_t queries, const Visit& visit) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float* own = dq.values + 16 * slab + n / 2 * 8 + n % 2 * 2;
      visit(n % 2, place_of(n / 2, query, queries), float4{own[0], own[1], own[4], own[5]});
    }
  }

  // An empty row adds its zeros to the tile's first query, because ptxas puts a branch round each conditional addition.
  SPANATTN_DEVICE void add_direct(const Rows& dq, const plan::WorkItem& item, int query, int first_query,
                                  int lane) const {
    if (params_.dq_marks != nullptr) turn_of(item).await(first_query);
    const int64_t queries = params_.rows.queries;
    const auto sums_of = [&](int own_query) {
      return params_.rows.dq_slab<T::kSumColumns>(item.sequence.batch, item.head, greater(own_query, first_query), 0) +
             (lane & 3) * 4;
    };
    float* sums[] = {sums_of(query), sums_of(query + 8)};
#pragma unroll
    for (int slab = T::kDqSlabs; slab < T::kDqSlabs + T::kDirectSlabs; ++slab) {
      const int64_t start = typename T::DqColumns{group()}.column(slab * kSlabColumns) * queries;
      for_each_quad(dq, slab, query, queries,
                    [&](int row, int64_t place, float4 quad) { ptx::add(sums[row] + start + place, quad); });
    }
  }

  SPANATTN_DEVICE void write_direct(const Rows& dq, const plan::WorkItem& item, int query, int first_query,
                                    int lane) const {
    const TokenTensor& to = params_.dq.tensor;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t* pairs =
          static_cast<uint32_t*>(to.data) + (to.offset(item.sequence.batch, query + 8 * row, item.head) >> 1);
      const int columns = query + 8 * row >= first_query ? to.size : 0;
#pragma unroll
      for (int own = T::kDqSlabs * kSlabColumns; own < T::DqColumns::kCount; own += 8) {
        const int column = typename T::DqColumns{group()}.column(own) + 2 * (lane & 3);
        const float* values = dq.values + own / 2 + 2 * row;
        if (column < columns) pairs[column >> 1] = rounded(values[0], values[1]);
      }
    }
  }

  SPANATTN_DEVICE void write(uint32_t tile, const plan::WorkItem& item) const {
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
      const float* sixteen = shared_.buffers[chunk / 4][warp_ + row / kWarpRows].dq + row % kWarpRows * T::kSumColumns +
                             place_of(chunk / 2 % 2, first_query + row, kWarpRows);
      const auto pair = [&](int m) {
        const float2 sums = reinterpret_cast<const float2*>(sixteen)[2 * m + chunk % 2];
        return rounded(sums.x, sums.y);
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
      if (is_unused(column)) continue;
      const float* staged = shared_.buffers[column / kSlabColumns][warp].dq + column % kSlabColumns * kWarpRows;
      ptx::bulk_add(slab_of(item, query, column), ptx::shared_address(staged) + empty_rows * kRowBytes,
                    (kRows - empty_rows) * kRowBytes);
    }
  }

  // In the next two, `column` counts in the warpgroup's share.
  SPANATTN_DEVICE bool is_unused(int column) const {
    return T::kHeadSize % kPanelColumns != 0 && typename T::DqColumns{group()}.column(column) >= T::kHeadSize;
  }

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

// Writing one warp's 16 rows of each gradient. No barrier wider than the warp is needed.
#pragma once

#include "cuda/ptx/global.cuh"
#include "cuda/sm90/backward/shared.cuh"

namespace spanattn::sm90 {

// Makes the jobs of one sequence and head add to dQ in the order of their tickets. Each walks its queries upwards, and
// each of its warps keeps a mark below which it has added all. A warp adds only below the marks of the same warp of the
// earlier jobs, which have all begun, so none waits for ever.
class DqTurn {
 public:
  SPANATTN_DEVICE DqTurn(const BackwardParams& params, const plan::WorkItem& item, int warp)
      : mark_(params.dq_marks + (int64_t{item.head} * kDqMarksPerJob + warp) * params.schedule.plan.max_rows +
              item.row),
        // Under a band, the job before has waited for all that matter.
        earlier_jobs_(WarpTeam::uniform(params.schedule.pattern.empty() ? lesser(item.rank, 1) : item.rank)) {}

  // The additions land in L2, as the mark does, so their being complete is all the order that it needs.
  SPANATTN_DEVICE void move_mark(int query) const {
    ptx::await_stores();
    if (ptx::is_elected()) ptx::store_relaxed(mark_, query);
  }

  // One earlier job's mark for each lane.
  SPANATTN_DEVICE int look_back(int skipped = 0) const {
    const int distance = skipped + WarpTeam::rank();
    return distance < earlier_jobs_ ? ptx::load_relaxed(mark_ - 1 - distance) : plan::kMaxTokens;
  }

  SPANATTN_DEVICE void await(int query, int looked_back) const {
    for (int skipped = 0;; looked_back = look_back(skipped)) {
      if (!WarpTeam::any(looked_back <= query)) skipped += cuda::kWarpSize;
      if (skipped >= earlier_jobs_) return;
    }
  }

 private:
  int* mark_;
  int earlier_jobs_;
};

// Adds to dQ's sums by the copy engine: atomics from registers would hold up every other use of shared memory.
template <class T>
class DqOutput {
 public:
  using Rows = Accumulator<T::DqColumns::kCount>;

  SPANATTN_DEVICE DqOutput(const BackwardParams& params, BackwardShared<T>& shared, const plan::WorkItem& item,
                           uint32_t tile, int warp)
      : params_(params),
        buffer_(shared.buffers[warp]),
        item_(item),
        target_(shared.dq_targets[tile % DqTarget::kRing]),
        warp_(warp) {
    if (params.dq_marks == nullptr) return;
    const DqTurn turn(params, item, warp);
    turn.move_mark(target_.first_query);
    looked_back_ = turn.look_back();
  }

  // Fills the buffer from this slab on.
  SPANATTN_DEVICE void stage(const Rows& dq, int first_slab = 0) const {
    await_buffer();
    const int lane = ptx::lane_afresh();
    const int query = target_.first_query - target_.empty_rows + lane / 4;
#pragma unroll
    for (int step = 0; step < 2 * slabs_from(first_slab); ++step) {
      const int position = cuda::QueryRows::sixteen_at(step % 2, query) + lane % 4 * 4;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* own = dq.values + 16 * first_slab + 8 * step + 2 * row;
        *reinterpret_cast<float4*>(&buffer_.dq[step / 2][lane / 4 + 8 * row][position]) = {own[0], own[1], own[4],
                                                                                           own[5]};
      }
    }
  }

  // After stage() and publish_staged().
  SPANATTN_DEVICE void add(const Rows& dq) const {
    if (params_.dq_marks != nullptr) DqTurn(params_, item_, warp_).await(target_.first_query, looked_back_);
#pragma unroll
    for (int first_slab = 0; first_slab < kSlabs; first_slab += T::kDqSlabs) {
      if (first_slab > 0) {
        stage(dq, first_slab);
        publish_staged();
      }
      if (ptx::is_elected()) add_staged(first_slab);
    }
  }

 private:
  static constexpr int kSlabColumns = cuda::QueryRows::kSlabColumns;
  static constexpr int kSlabs = T::DqColumns::kCount / kSlabColumns;
  SPANATTN_DEVICE static constexpr int slabs_from(int first) { return lesser(kSlabs - first, T::kDqSlabs); }

  SPANATTN_DEVICE void add_staged(int first_slab) const {
    const int first_row = warp_ * kWarpRows & (T::kTileQueries - 1);
    const int empty_rows = greater(target_.empty_rows - first_row, 0);
    if (empty_rows >= kWarpRows) return;
    float* sums = target_.sums + (first_row + empty_rows) * kSlabColumns;
#pragma unroll
    for (int slab = 0; slab < slabs_from(first_slab); ++slab) {
      const int column = typename T::DqColumns{warp_ >> 2}.column((first_slab + slab) * kSlabColumns);
      ptx::bulk_add(sums + int64_t{column} * params_.rows.queries, ptx::shared_address(buffer_.dq[slab][empty_rows]),
                    (kWarpRows - empty_rows) * kSlabColumns * sizeof(float));
    }
    ptx::commit_stores();
  }

  const BackwardParams& params_;
  WarpBuffer<T::kDqSlabs>& buffer_;
  const plan::WorkItem& item_;
  const DqTarget& target_;
  int warp_;
  int looked_back_ = 0;
};

// Writes dK or dV.
template <class T>
class KeyOutput {
 public:
  // `first_row` is the warp's among the item's keys; negative in the rows of zeros before them.
  SPANATTN_DEVICE KeyOutput(const BackwardParams& params, BackwardShared<T>& shared, const plan::WorkItem& item,
                            int first_row, int warp)
      : panel_(shared.buffers[warp].panel),
        accumulates_(params.accumulates),
        batch_(item.sequence.batch),
        head_(item.head / params.schedule.order.heads_per_ticket),
        first_key_(item.region.queries.begin),
        first_row_(first_row) {}

  template <class Columns>
  SPANATTN_DEVICE void store(const Accumulator<Columns::kCount>& sums, Columns columns,
                             const TokenTensor& tensor) const {
    if (tensor.dtype == SPANATTN_FLOAT32) return store_wide(sums, columns, tensor);
    await_buffer();
    // Through the buffer, so that each lane writes 16 bytes of a row.
#pragma unroll
    for (int first = 0; first < Columns::kCount; first += kPanelColumns) {
      const int width = lesser(Columns::kCount - first, kPanelColumns);
      __syncwarp();
#pragma unroll
      for (int step = 0; step < width / 16; ++step) {
        uint32_t matrix[4];
        sums.template round_step<T::kElement>(first / 16 + step, matrix);
        ptx::store_matrix(panel_.matrix_address(0, step), matrix);
      }
      __syncwarp();
      const int chunk = lane_ % 8;
      const int column = columns.column(first) + 8 * chunk;
#pragma unroll
      for (int n = 0; n < kWarpRows / 4; ++n) {
        const int row = lane_ / 8 + 4 * n;
        const uint4 values = panel_.chunk(row, chunk);
        if (first_row_ + row >= 0 && 8 * chunk < width && column < tensor.size)
          static_cast<uint4*>(tensor.data)[(offset_of(row, tensor) + column) >> 3] = values;
      }
    }
  }

 private:
  template <class Columns>
  SPANATTN_DEVICE void store_wide(const Accumulator<Columns::kCount>& sums, Columns columns,
                                  const TokenTensor& tensor) const {
#pragma unroll
    for (int own_row = 0; own_row < 2; ++own_row) {
      const int row = ptx::lane_afresh() / 4 + 8 * own_row;
      float* vector = static_cast<float*>(tensor.data) + offset_of(row, tensor);
#pragma unroll
      for (int n = 0; n < Columns::kCount / 8; ++n) {
        const int column = columns.column(8 * n) + 2 * (lane_ % 4);
        const float* own = sums.values + 4 * n + 2 * own_row;
        // An atomic addition only because it need not wait for a load: nothing else writes here.
        if (first_row_ + row >= 0 && column < tensor.size)
          ptx::add_or_store(accumulates_, vector + column, own[0], own[1]);
      }
    }
  }

  SPANATTN_DEVICE int64_t offset_of(int row, const TokenTensor& tensor) const {
    return tensor.offset(batch_, first_key_ + first_row_ + row, head_);
  }

  SharedTile<kWarpRows, kPanelColumns>& panel_;
  bool accumulates_;
  int lane_ = ptx::lane_afresh();
  int batch_;
  int head_;
  int first_key_;
  int first_row_;
};

}  // namespace spanattn::sm90

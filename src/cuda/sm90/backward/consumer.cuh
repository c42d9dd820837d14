// The backward loop. A consumer warpgroup owns 64 keys, and keeps their dK and dV in registers over all query tiles and
// query heads, so those sum in one order.
//
// Scores are transposed, keys by queries, so that P and the slopes dS feed dV += P dO and dK += dS Q from registers.
// For dQ = dS^T K the warpgroups exchange dS through shared memory and split the columns. That product runs a step
// late, so neither waits for the other, and one's exponentials fall under the other's products.
#pragma once

#include "cuda/sm90/backward/shared.cuh"

namespace spanattn::sm90 {

template <class T>
class BackwardConsumer {
 public:
  SPANATTN_DEVICE BackwardConsumer(const BackwardParams& params, BackwardShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SPANATTN_DEVICE void run() {
    const int heads = params_.schedule.order.heads_per_ticket;
    uint32_t tickets = 0;
    for (int member = 0; WarpTeam::uniform(shared_.jobs.await(job_).kind) != Job::kStop; ++job_) {
      if (member == 0) {
        dk_ = {};
        dv_ = {};
        shared_.key_channel.await(tickets++);
      }
      first_row_ = warp_ * kWarpRows - WarpTeam::uniform(T::empty_rows(item()));
      const int tiles = WarpTeam::uniform(item().tile_count);
      if (tiles > 0) {
        step<false>();
#pragma unroll 1
        for (int n = 1; n < tiles; ++n) step<true>();
        Accumulator<kDqColumns> dq;
        issue_dq(dq);
        stage_dq<0>(dq);
        publish_staged();
        add_staged_dq();
      }
      if (++member == heads) {
        member = 0;
        shared_.key_channel.release(0);
        dk_.scale_rows({params_.scale.with_sign(), params_.scale.with_sign()});
        store(dk_, params_.dk);
        store(dv_, params_.dv);
      }
      __syncwarp();
      shared_.jobs.release(job_, WarpTeam::rank() == 0);
    }
    ptx::await_stores_read();
  }

 private:
  static constexpr int kQueries = T::kTileQueries;
  static constexpr int kDqColumns = T::kHeadSize / T::kGroups;
  using KeyRows = SharedRows<T::kBlockKeys, T::kHeadSize>;

  template <bool kOwesDq>
  SPANATTN_DEVICE void step() {
    shared_.query_channel.await(tile_);
    const uint32_t slot = shared_.query_channel.slot(tile_);
    const auto& notes = shared_.notes[slot];
    const bool is_masked = WarpTeam::any(notes.visit.tests != 0) || first_row_ < 0;
    plan::CellBits visible;
    if (is_masked) visible = visible_cells(notes.visit);

    Accumulator<kQueries> scores;
    Accumulator<kQueries> slopes;  // dP, then dS
    issue_product_transposed<T::kElement>(scores, KeyRows{shared_.k, group_afresh() * kGroupRows}, shared_.q[slot]);
    issue_product_transposed<T::kElement>(slopes, KeyRows{shared_.v, group_afresh() * kGroupRows}, shared_.dout[slot]);

    const bool has_peaks = WarpTeam::any(notes.has_peaks != 0);
    const float scale = params_.scale.sign * params_.scale.base2;
    ptx::wgmma_wait<1>();
    ptx::pin(scores.values);
    if (has_peaks) for_each_query(notes.peak, [&](int n, float peak) { scores.values[n] -= peak; });
    for_each_query(notes.offset,
                   [&](int n, float offset) { scores.values[n] = ptx::exp2(fmaf(scores.values[n], scale, -offset)); });
    if (is_masked) scores.hide_all_but(visible, 0);
    ptx::pin(scores.values);

    ptx::wgmma_wait<0>();
    ptx::pin(slopes.values);
    for_each_query(notes.delta,
                   [&](int n, float delta) { slopes.values[n] = scores.values[n] * (slopes.values[n] - delta); });
    Operand<kQueries> probabilities;
    Operand<kQueries> rounded_slopes;
    scores.template round_into<T::kElement>(probabilities);
    slopes.template round_into<T::kElement>(rounded_slopes);
    const Interval queries{notes.visit.first_key - notes.visit.columns.begin, notes.visit.first_key};

    Accumulator<kDqColumns> dq;
    if constexpr (kOwesDq) issue_dq(dq);
    issue_product<T::kElement>(dv_, probabilities, shared_.dout[slot]);
    stage_slopes(rounded_slopes);
    issue_product<T::kElement>(dk_, rounded_slopes, shared_.q[slot]);
    if constexpr (kOwesDq) stage_dq<2>(dq);
    publish_staged();
    shared_.slope_channel.filled[shared_.slope_channel.slot(tile_)].arrive_if(WarpTeam::rank() == 0);
    if constexpr (kOwesDq) add_staged_dq();

    ptx::wgmma_wait<0>();
    ptx::pin(dk_.values);
    ptx::pin(dv_.values);
    ptx::pin(probabilities.steps);
    ptx::pin(rounded_slopes.steps);
    __syncwarp();
    shared_.query_channel.release(tile_++);
    owed_padding_ = queries;
  }

  // Calls `visit(n, the value of accumulator n's query)`.
  template <class Visit>
  SPANATTN_DEVICE static void for_each_query(const float (&values)[kQueries], const Visit& visit) {
    const float2* pairs = reinterpret_cast<const float2*>(values) + WarpTeam::rank() % 4;
#pragma unroll
    for (int n = 0; n < kQueries / 2; ++n) visit(n, n % 2 == 0 ? pairs[n / 4 * 4].x : pairs[n / 4 * 4].y);
  }

  SPANATTN_DEVICE plan::CellBits visible_cells(const plan::TileVisit& visit) const {
    const plan::CellBits own_rows{{row_of(0) >= 0 ? ~0U : 0U, row_of(1) >= 0 ? ~0U : 0U}};
    return pattern_cells(params_.schedule, item(), visit, first_row_) & own_rows &
           plan::band_cells(visit, first_row_, WarpTeam::rank());
  }

  SPANATTN_DEVICE void stage_slopes(const Operand<kQueries>& slopes) {
    const uint32_t slot = shared_.slope_channel.slot(tile_);
    shared_.slope_channel.await_room(tile_);
#pragma unroll
    for (int step = 0; step < slopes.kSteps; ++step) {
      ptx::store_matrix(shared_.slopes[slot].matrix_address(warp_ * kWarpRows, step), slopes.steps[step]);
    }
  }

  SPANATTN_DEVICE static void publish_staged() {
    ptx::fence_async_proxy();
    __syncwarp();
  }

  // For the tile before tile_.
  SPANATTN_DEVICE void issue_dq(Accumulator<kDqColumns>& dq) {
    shared_.slope_channel.await(tile_ - 1);
    issue_transposed_product<T::kElement>(dq, shared_.slopes[shared_.slope_channel.slot(tile_ - 1)], shared_.k,
                                          group_afresh() * kDqColumns);
  }

  template <int kStillPending>
  SPANATTN_DEVICE void stage_dq(Accumulator<kDqColumns>& dq) {
    ptx::await_stores_read();
    __syncwarp();
    ptx::wgmma_wait<kStillPending>();
    ptx::pin(dq.values);
    shared_.slope_channel.release(tile_ - 1);
    const int lane = WarpTeam::rank();
#pragma unroll
    for (int step = 0; step < kDqColumns / 16; ++step) {
      const int position = cuda::QueryRows::sixteen_at(step, first_dq_query() + lane / 4) + lane % 4 * 4;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* own = dq.values + 8 * step + 2 * row;
        *reinterpret_cast<float4*>(&shared_.dq[warp_][lane / 4 + 8 * row][position]) = {own[0], own[1], own[4], own[5]};
      }
    }
  }

  // By the copy engine: atomics from registers would hold up every other use of shared memory.
  SPANATTN_DEVICE void add_staged_dq() const {
    const int padding = greater(owed_padding_.end - first_dq_query(), 0);
    if (WarpTeam::rank() == 0 && padding < kWarpRows) {
      ptx::bulk_add(params_.rows.dq_sums_of(item().sequence.batch, item().head, first_dq_query() + padding, group()),
                    ptx::shared_address(shared_.dq[warp_][padding]),
                    (kWarpRows - padding) * kDqColumns * sizeof(float));
      ptx::commit_stores();
    }
  }

  SPANATTN_DEVICE int first_dq_query() const { return owed_padding_.begin + warp_ % 4 * kWarpRows; }

  SPANATTN_DEVICE void store(const Accumulator<T::kHeadSize>& gradient, const TokenTensor& tensor) const {
    const int head = item().head / params_.schedule.order.heads_per_ticket;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (row_of(row) < 0) continue;
      const int64_t offset = tensor.offset(item().sequence.batch, item().region.queries.begin + row_of(row), head);
      gradient.store_row(row, static_cast<uint32_t*>(tensor.data) + (offset >> 1), tensor.size, ptx::pack<T::kElement>);
    }
  }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.jobs[job_].item; }
  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  // The same, but seeming to change at each step: the compiler would otherwise keep some thirty descriptors of K and V
  // in registers across the loop.
  SPANATTN_DEVICE int group_afresh() const { return ptx::blur_lowest_bit(warp_, tile_) >> 2; }
  // Among the item's keys; negative in the rows of zeros before them.
  SPANATTN_DEVICE int row_of(int own_row) const { return first_row_ + WarpTeam::rank() / 4 + 8 * own_row; }

  const BackwardParams& params_;
  BackwardShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  uint32_t job_ = 0;
  uint32_t tile_ = 0;
  int first_row_ = 0;
  // Of the tile whose dQ is owed: from the token that its first row would be, to the first that it really holds.
  Interval owed_padding_;

  Accumulator<T::kHeadSize> dk_;
  Accumulator<T::kHeadSize> dv_;
};

}  // namespace spanattn::sm90

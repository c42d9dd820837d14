// The 8-bit loop. A consumer warpgroup owns 64 rows of each job.
//
// A step issues the previous tile's product with V, and then this tile's scores. The first is added to the sums while
// the tensor cores are on the second, which frees the weights' registers in time for the next weights.
#pragma once

#include "cuda/kernels/sm90_eight_bit/shared.cuh"
#include "cuda/ptx/wgmma_bytes.cuh"
#include "cuda/tile/byte_softmax.cuh"
#include "cuda/tile/quantising.cuh"

namespace spanattn::sm90 {

template <class T>
class EightBitConsumer {
 public:
  SPANATTN_DEVICE EightBitConsumer(const EightBitParams& params, EightBitShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SPANATTN_DEVICE void run() {
    if (group() == T::kGroups - 1) pass_turn();
    for (;; ++job_) {
      const Job::Kind kind = take_job();
      if (tiles_left_ == 0) {
        if (kind == Job::kStop) break;
        sit_out();
        continue;
      }
      attend();
    }
    ptx::await_stores_read();
  }

 private:
  using Sums = cuda::WeightedSums<T::kValueSize>;

  // Sets tiles_left_, to 0 if the job has no rows for this warpgroup.
  SPANATTN_DEVICE Job::Kind take_job() {
    const Job& job = shared_.jobs.await(job_);
    const int first_query = query_at(T::block_in_cluster() * T::kBlockQueries + group() * kGroupRows);
    const int tiles = job.item.tile_count;
    tiles_left_ = WarpTeam::uniform(first_query < job.item.region.queries.size() ? tiles : 0);
    return WarpTeam::uniform(job.kind);
  }

  SPANATTN_DEVICE void attend() {
    take_queries();
    sums_ = {};
    step</*kHasValues=*/false>();
#pragma unroll 1
    while (tiles_left_ > 0) step</*kHasValues=*/true>();
    issue_values();
    add_values</*kStillPending=*/0>();
    finish_job();
  }

  SPANATTN_DEVICE void take_queries() {
    shared_.q_channel.await(queries_++);
    const cuda::RowValues scales = cuda::quantise_queries<T::kElement, T::kHeadSize>(
        warp_ * kWarpRows, [&](int row, int index) { return shared_.q.chunk(row, index); }, statistics().key_means,
        shared_.quantised_q, shared_.mean_scores);
    for (int row = 0; row < 2; ++row) query_units_[row] = scales[row] * (8 * params_.scale.base2);
    publish_staged();
    shared_.q_channel.release(0);
    ptx::sync_named(1 + T::kGroups + group(), 128);
  }

  template <bool kHasValues>
  SPANATTN_DEVICE void step() {
    shared_.record_channel.await(tile_);
    // Three warpgroups have no registers for both products at once, and keep the tensor cores busy without.
    constexpr bool kOverlaps = T::kGroups == 2;
    if constexpr (kHasValues && !kOverlaps) {
      issue_values();
      add_values</*kStillPending=*/0>();
    }
    take_turn();
    if constexpr (kHasValues && kOverlaps) issue_values();
    issue_scores();
    pass_turn();

    const RecordStage<T>& stage = stage_of(tile_);
    const float key_scale = stage.record.key_scales[WarpTeam::member() % 4];
    const uint32_t tests = stage.visit.tests;
    if constexpr (kHasValues && kOverlaps) add_values</*kStillPending=*/1>();
    cuda::ScoreUnits units(query_units_, key_scale);
    const bool is_masked = WarpTeam::any(tests != 0);
    // This branch also keeps ptxas from moving the wait above the sums.
    plan::CellBits visible;
    if (is_masked) {
      visible = pattern_cells(params_.schedule, item(), stage.visit, query_at(first_row())) &
                plan::band_cells(stage.visit, query_at(warp_ * kWarpRows), ptx::lane_afresh());
    }

    ptx::wgmma_wait<0>();
    ptx::pin(scores_.values);
    if (is_masked) cuda::ByteWeights::hide_all_but(visible, scores_, units);
    weights_.weigh(scores_, units);
    sums_.follow(weights_.top);
    ++tile_;
    --tiles_left_;
  }

  SPANATTN_DEVICE void issue_scores() {
    const uint32_t queries = ptx::shared_address(shared_.quantised_q) + group() * kGroupRows * T::kHeadSize;
    const uint32_t keys = ptx::shared_address(stage_of(tile_).record.k);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < T::kHeadSize / 32; ++step) {
      ptx::wgmma_int8(scores_.values, ptx::byte_descriptor<T::kHeadSize>(queries, step),
                      ptx::byte_descriptor<T::kHeadSize>(keys, step), step > 0);
    }
    ptx::wgmma_commit();
  }

  SPANATTN_DEVICE void issue_values() {
    const uint32_t values = ptx::shared_address(stage_of(tile_ - 1).record.v);
    ptx::pin(weights_.steps);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < cuda::kRecordKeys / 32; ++step) {
      ptx::wgmma_e4m3(product_.values, weights_.steps[step], ptx::byte_descriptor<cuda::kRecordKeys>(values, step),
                      step > 0);
    }
    ptx::wgmma_commit();
  }

  template <int kStillPending>
  SPANATTN_DEVICE void add_values() {
    ptx::wgmma_wait<kStillPending>();
    ptx::pin(product_.values);
    ptx::pin(weights_.steps);
    shared_.record_channel.release(tile_ - 1);
    sums_.add(product_, weights_.top);
    ptx::pin(sums_.out.values);
  }

  SPANATTN_DEVICE void finish_job() {
    const float* mean_scores = shared_.mean_scores + warp_ * kWarpRows + ptx::lane_afresh() / 4;
    const cuda::RowTotals totals = sums_.finish({mean_scores[0], mean_scores[8]}, statistics());
    WarpOutput<T>::stage(sums_.out, shared_.out[warp_]);
    const WarpOutput<T> output(params_, item(), first_row());
    if (output.store_rows(sums_.out, totals, shared_.out[warp_])) output.store_rest(sums_.out, totals);
    release_job();
  }

  // A job with no keys, or with no rows for this warpgroup: only keeps the barriers in step.
  SPANATTN_DEVICE void sit_out() {
    const int tiles = WarpTeam::uniform(item().tile_count);
    if (tiles == 0) {
      WarpOutput<T>(params_, item(), first_row()).store_keyless();
    } else {
      shared_.q_channel.await(queries_++);
      shared_.q_channel.release(0);
    }
    for (int n = 0; n < tiles; ++n, ++tile_) {
      shared_.record_channel.await(tile_);
      take_turn();
      pass_turn();
      shared_.record_channel.release(tile_);
    }
    release_job();
  }

  SPANATTN_DEVICE void release_job() {
    __syncwarp();
    shared_.jobs.release(job_, WarpTeam::member() == 0);
  }

  // Named barrier 1 + g is warpgroup g's turn: it waits there, and the warpgroup before it arrives.
  SPANATTN_DEVICE void take_turn() const {
    if constexpr (T::kTakesTurns) ptx::sync_named(1 + group(), 256);
  }
  SPANATTN_DEVICE void pass_turn() const {
    if constexpr (T::kTakesTurns) ptx::arrive_named(1 + (group() + 1) % T::kGroups, 256);
  }

  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  SPANATTN_DEVICE int first_row() const { return T::block_in_cluster() * T::kBlockQueries + warp_ * kWarpRows; }
  SPANATTN_DEVICE int query_at(int row) const { return T::kPacksHeads ? params_.schedule.packed.query_at(row) : row; }
  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.jobs[job_].item; }
  SPANATTN_DEVICE const auto& statistics() const { return shared_.statistics[(queries_ - 1) % 2]; }
  SPANATTN_DEVICE const RecordStage<T>& stage_of(uint32_t tile) const {
    return shared_.stages[shared_.record_channel.stage(tile)];
  }

  const EightBitParams& params_;
  EightBitShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  // How many of each this warp has begun: the counts of the channels.
  uint32_t job_ = 0;
  uint32_t queries_ = 0;
  uint32_t tile_ = 0;
  int tiles_left_ = 0;

  cuda::RowValues query_units_;  // see cuda::ScoreUnits
  cuda::IntegerScores scores_;
  cuda::ByteWeights weights_;
  typename Sums::Product product_;
  Sums sums_;
};

}  // namespace spanattn::sm90

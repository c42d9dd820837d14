// The forward loop. A consumer warpgroup owns 64 queries of each job.
//
// A step issues one tile's scores S = Q K^T and the previous tile's O += P V together, and runs the softmax of S while
// the tensor cores are on the second product. Where jobs chain, the previous tile may be the previous job's last.
#pragma once

#include "cuda/sm90/forward/output.cuh"

namespace spanattn::sm90 {

template <class T>
class Consumer {
 public:
  SPANATTN_DEVICE Consumer(const ForwardParams& params, ForwardShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SPANATTN_DEVICE void run() {
    if (group() == T::kGroups - 1) pass_turn();
    bool values_pending = false;  // the previous job's last
    for (;; ++job_) {
      const bool stops = WarpTeam::uniform(shared_.jobs.await(job_).kind) == Job::kStop;
      tiles_left_ = own_tiles();
      if (tiles_left_ == 0) {
        if (values_pending) drain(job_ - 1);
        values_pending = false;
        if (stops) break;
        sit_out();
        continue;
      }
      if (values_pending) {
        step<Step::kHandover>();
      } else {
        step<Step::kFirst>();
      }
#pragma unroll 1
      while (tiles_left_ > 0) step<Step::kSteady>();
      values_pending = T::kChainsJobs;
      if (!values_pending) drain(job_);
    }
    ptx::await_stores_read();
  }

 private:
  enum class Step {
    kFirst,     // a job's first tile, with nothing before it
    kSteady,    // any later tile
    kHandover,  // a job's first tile, with the previous job's last
  };

  struct Hidden {
    bool any = false;
    plan::CellBits visible;
  };

  template <Step kStep>
  SPANATTN_DEVICE void step() {
    constexpr bool kOpensJob = kStep != Step::kSteady;
    if constexpr (kOpensJob) open_job();
    --tiles_left_;

    const Hidden hidden = await_keys();
    take_turn();
    issue_scores();
    if constexpr (kStep != Step::kFirst) issue_values();
    pass_turn();

    cuda::RowTotals previous_job;
    if constexpr (kStep == Step::kHandover) previous_job = softmax_.totals(scale());
    if constexpr (kOpensJob) softmax_.start(WarpTeam::uniform(shared_.jobs[job_].kind) == Job::kCareful);

    ptx::wgmma_wait<kStep == Step::kFirst ? 0 : 1>();
    ptx::pin(scores_.values);
    shared_.k_channel.release(tile_);
    if constexpr (!T::kQInRegisters || kOpensJob) shared_.q_channel.release(0, T::kQInRegisters || tiles_left_ == 0);
    if (hidden.any) [[unlikely]] scores_.hide_all_but(hidden.visible);
    const cuda::Rescale rescale = softmax_.advance(scores_, scale());
    ptx::pin(scores_.values);

    if constexpr (kStep != Step::kFirst) await_values();
    if (kStep == Step::kSteady && rescale.is_needed) [[unlikely]] out_.scale_rows(rescale.factor);
    scores_.template round_into<T::kElement>(probabilities_);
    if constexpr (kStep == Step::kHandover) finish_job(job_ - 1, previous_job);
    out_has_sums_ = !kOpensJob;
    ++tile_;
  }

  // Ends a job that no other follows at once.
  SPANATTN_DEVICE void drain(uint32_t job) {
    issue_values();
    const cuda::RowTotals totals = softmax_.totals(scale());
    await_values();
    finish_job(job, totals);
  }

  SPANATTN_DEVICE void open_job() {
    shared_.q_channel.await(queries_++);
    if constexpr (T::kQInRegisters) {
#pragma unroll
      for (int step = 0; step < q_.kSteps; ++step) ptx::load_matrix(q_.steps[step], shared_.q.matrix_address(warp_ * kWarpRows, step));
    }
  }

  // The mask is worked out here, before the scores take their registers.
  SPANATTN_DEVICE Hidden await_keys() const {
    shared_.k_channel.await(tile_);
    const plan::TileVisit& visit = shared_.visits[shared_.k_channel.slot(tile_)];
    Hidden hidden;
    if (WarpTeam::any(visit.tests != 0)) [[unlikely]] {
      WarpTeam warp;
      hidden.visible = plan::band_cells(visit, warp_ * kWarpRows, warp.rank());
      if (warp.any((visit.tests & plan::TileVisit::kTestPattern) != 0)) [[unlikely]] {
        const plan::PatternCells cells(shared_.jobs[job_].item, visit, first_row(), warp.rank());
        hidden.visible = hidden.visible & cells.visible(params_.plan, params_.pattern, warp);
      }
      hidden.any = warp.any((hidden.visible.rows[0] & hidden.visible.rows[1]) != low_bits(T::kTileKeys / 4));
    }
    return hidden;
  }

  SPANATTN_DEVICE void issue_scores() {
    const auto& keys = shared_.k[shared_.k_channel.slot(tile_)];
    if constexpr (T::kQInRegisters) {
      issue_product_transposed<T::kElement>(scores_, q_, keys);
    } else {
      issue_product_transposed<T::kElement>(scores_, SharedRows<T::kBlockQueries, T::kHeadSize>{shared_.q, group() * kGroupRows}, keys);
    }
  }

  SPANATTN_DEVICE void issue_values() {
    shared_.v_channel.await(tile_ - 1);
    issue_product<T::kElement>(out_, probabilities_, shared_.v[shared_.v_channel.slot(tile_ - 1)], out_has_sums_);
  }

  SPANATTN_DEVICE void await_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(out_.values);
    ptx::pin(probabilities_.steps);
    shared_.v_channel.release(tile_ - 1);
  }

  // Stores the warp's rows, or asks for a careful second try if any is not finite. Each row is stored exactly once.
  SPANATTN_DEVICE void finish_job(uint32_t count, const cuda::RowTotals& totals) {
    const Job& job = shared_.jobs[count];
    out_.scale_rows(totals.inverse_sum);
    const WarpOutput<T> output(params_, job.item, first_row());
    if (!output.is_finite(out_) && WarpTeam::any(job.kind == Job::kFirstTry)) [[unlikely]] {
      if (WarpTeam::rank() == 0) shared_.jobs.report_failure(count, cluster_warp());
    } else if (WarpTeam::any((job.warps >> cluster_warp() & 1) != 0)) {
      output.store(out_, totals.lse, shared_.out[T::kOutPanels > 0 ? warp_ : 0]);
    }
    release_job(count);
  }

  // A job with no keys, or with no rows for this warpgroup: only keeps the barriers in step.
  SPANATTN_DEVICE void sit_out() {
    const plan::WorkItem& item = shared_.jobs[job_].item;
    const int tiles = WarpTeam::uniform(item.tile_count);
    if (tiles == 0) {
      WarpOutput<T>(params_, item, first_row()).store_keyless();
    } else {
      shared_.q_channel.await(queries_++);
      shared_.q_channel.release(0);
    }
    for (int n = 0; n < tiles; ++n, ++tile_) {
      shared_.k_channel.await(tile_);
      take_turn();
      pass_turn();
      shared_.k_channel.release(tile_);
      shared_.v_channel.await(tile_);
      shared_.v_channel.release(tile_);
    }
    release_job(job_);
  }

  SPANATTN_DEVICE int own_tiles() const {
    const plan::WorkItem& item = shared_.jobs[job_].item;
    const int group_row = T::block_rank() * T::kBlockQueries + group() * kGroupRows;
    return WarpTeam::uniform(group_row < item.region.queries.size() ? item.tile_count : 0);
  }

  SPANATTN_DEVICE void release_job(uint32_t count) {
    __syncwarp();
    shared_.jobs.release(count, WarpTeam::rank() == 0);
  }

  // Named barrier 1 + g is warpgroup g's turn: it waits there, and the warpgroup before it arrives.
  SPANATTN_DEVICE void take_turn() const {
    if constexpr (T::kTakesTurns) ptx::sync_named(1 + group(), 256);
  }
  SPANATTN_DEVICE void pass_turn() const {
    if constexpr (T::kTakesTurns) ptx::arrive_named(1 + (group() + 1) % T::kGroups, 256);
  }

  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  SPANATTN_DEVICE int cluster_warp() const { return T::block_rank() * T::kConsumerWarps + warp_; }
  SPANATTN_DEVICE int first_row() const { return cluster_warp() * kWarpRows; }
  SPANATTN_DEVICE cuda::Scale scale() const { return {params_.scale, params_.scale_log2}; }

  const ForwardParams& params_;
  ForwardShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  // How many of each this warp has begun: the counts of the channels.
  uint32_t job_ = 0;
  uint32_t queries_ = 0;
  uint32_t tile_ = 0;
  int tiles_left_ = 0;
  bool out_has_sums_ = false;

  Operand<T::kHeadSize> q_;
  Accumulator<T::kTileKeys> scores_;
  Operand<T::kTileKeys> probabilities_;
  Accumulator<T::kValueSize> out_;
  cuda::RowSoftmax<T::kElement> softmax_;
};

}  // namespace spanattn::sm90

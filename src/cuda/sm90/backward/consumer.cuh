// The backward loop. A consumer warpgroup owns 64 keys, and keeps their dK and dV in registers over all query tiles and
// query heads, so those sum in one order.
//
// Scores are transposed, keys by queries, so that P and the slopes dS feed dV += P dO and dK += dS Q from registers.
// For dQ = dS^T K the warpgroups exchange dS through shared memory and take half of dQ each. That product runs a step
// late, so neither waits for the other, and one's exponentials fall under the other's products.
#pragma once

#include "cuda/common/fragment_options.cuh"
#include "cuda/sm90/backward/output.cuh"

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
      first_row_ = key_warp() * kWarpRows - WarpTeam::uniform(T::empty_rows(item()));
      const int tiles = WarpTeam::uniform(item().tile_count);
      Dq dq;
      if (tiles > 0) {
        step<false>();
#pragma unroll 1
        for (int n = 1; n < tiles; ++n) step<true>();
        shared_.slope_channel.await(tile_ - 1);
        issue_dq(dq);
        await_dq<0>(dq);
      }
      if (++member == heads) {
        member = 0;
        finish_keys();
      }
      if (tiles > 0) add_dq(dq_output(), dq);
      if (params_.dq_marks != nullptr) DqTurn(params_, item(), warp_).move_mark(plan::kMaxTokens);
      __syncwarp();
      shared_.jobs.release(job_, WarpTeam::rank() == 0);
    }
    ptx::await_stores_read();
  }

 private:
  static constexpr int kQueries = T::kTileQueries;
  using Scores = Accumulator<kQueries>;
  using Dq = typename DqOutput<T>::Rows;
  using Dk = Accumulator<T::DkColumns::kCount>;
  using Dv = Accumulator<T::DvColumns::kCount>;
  using Notes = QueryTileNotes<kQueries>;

  // Two products share the tensor cores' queue only if their fragments fit these registers.
  static constexpr int kFreeRegisters = 192 - Dk::kCount - Dv::kCount;
  static constexpr bool kDpWaits = 2 * Scores::kCount > kFreeRegisters;
  static constexpr bool kDqWaits = Scores::kCount + Dq::kCount > kFreeRegisters;
  static constexpr bool kRoundsEarly = kDpWaits || T::kIsGeneral;  // and so forms dS from the rounded P
  static_assert(!(T::kIsGeneral && kDpWaits));
  static_assert(DqTarget::kRing >= T::kQueryStages + (kDqWaits ? 2 : 1));

  template <bool kOwesDq>
  SPANATTN_DEVICE void step() {
    shared_.query_channel.await(tile_);
    const uint32_t slot = shared_.query_channel.slot(tile_);
    Operand<kQueries> probabilities;
    Operand<kQueries> slopes;
    find_slopes<kOwesDq && !kDqWaits>(slot, probabilities, slopes);

    Dq dq;
    if constexpr (kOwesDq && !kDqWaits) issue_dq(dq);
    issue_product<T::kElement>(dv_, probabilities, shared_.dout[slot], typename T::DvColumns{group()});
    stage_slopes(slopes);
    issue_product<T::kElement>(dk_, slopes, shared_.q[slot], typename T::DkColumns{group()});
    if constexpr (kOwesDq && !kDqWaits) {
      const DqOutput<T> output = dq_output();
      await_dq<2>(dq);
      output.stage(dq);
      publish_slopes();
      output.add(dq);
    } else {
      publish_slopes();
    }

    ptx::wgmma_wait<0>();
    ptx::pin(dk_.values);
    ptx::pin(dv_.values);
    ptx::pin(probabilities.steps);
    ptx::pin(slopes.steps);
    __syncwarp();
    shared_.query_channel.release(tile_);
    if constexpr (kOwesDq && kDqWaits) {
      shared_.slope_channel.await(tile_ - 1);
      issue_dq(dq);
      const DqOutput<T> output = dq_output();
      await_dq<0>(dq);
      add_dq(output, dq);
    }
    ++tile_;
  }

  // P, as dropout leaves it, and dS = P (dP - delta).
  template <bool kDqFollows>
  SPANATTN_DEVICE void find_slopes(uint32_t slot, Operand<kQueries>& probabilities, Operand<kQueries>& rounded_slopes) {
    const Notes& notes = shared_.notes[slot];
    const bool is_masked = WarpTeam::any(notes.visit.tests != 0) || first_row_ < 0;
    const bool has_peaks = WarpTeam::any(notes.has_peaks != 0);
    plan::CellBits visible = plan::CellBits::all();
    if (is_masked) visible = visible_cells(notes.visit);

    Scores scores;
    Scores slopes;  // dP, then dS
    issue_product_transposed<T::kElement>(scores, own_rows(shared_.k), shared_.q[slot]);
    const auto issue_dp = [&] {
      issue_product_transposed<T::kElement>(slopes, own_rows(shared_.v), shared_.dout[slot]);
    };
    if constexpr (!kDpWaits && !T::kIsGeneral) issue_dp();

    const cuda::FragmentOptions<kQueries> options(params_.changes, item(), notes.visit, first_row_);
    plan::CellBits kept;
    if (T::kIsGeneral && options.drops()) kept = options.template kept</*kByKeys=*/true>();
    ptx::wgmma_wait<kDpWaits || T::kIsGeneral ? 0 : 1>();
    ptx::pin(scores.values);

    auto& softcap_slopes = shared_.buffers[warp_].softcap_slopes;
    if constexpr (T::kIsGeneral) {
      if (params_.changes.options.softcap > 0) await_buffer();
      options.change(scores, [&](int step, const auto& tanh) { softcap_slopes.keep(step, tanh); });
      issue_dp();  // the options needed its registers
    }
    if (has_peaks) notes.peak.for_each([&](int n, float peak) { scores.values[n] -= peak; });
    const float scale = params_.scale.sign * params_.scale.base2;
    notes.offset.for_each(
        [&](int n, float offset) { scores.values[n] = ptx::exp2(fmaf(scores.values[n], scale, -offset)); });
    if (is_masked) scores.hide_all_but(visible, 0);
    ptx::pin(scores.values);
    if constexpr (kRoundsEarly) {
      scores.template round_into<T::kElement>(probabilities);
      ptx::pin(probabilities.steps);
    }
    if constexpr (kDpWaits) issue_dp();

    // Here, since ptxas scatters the registers of what straddles a wait.
    if constexpr (kDqFollows) shared_.slope_channel.await(tile_ - 1);
    ptx::wgmma_wait<0>();
    ptx::pin(slopes.values);
    if (T::kIsGeneral && options.drops()) slopes.hide_all_but(kept, 0);
    const float factor = T::kIsGeneral ? params_.changes.options.dropout.factor : 1;
    notes.delta.for_each([&](int n, float delta) {
      const float probability = kRoundsEarly ? probabilities.template at<T::kElement>(n) : scores.values[n];
      slopes.values[n] = probability * fmaf(slopes.values[n], factor, -delta);
    });
    if (T::kIsGeneral && options.drops()) probabilities.clear_all_but(kept);
    if constexpr (!kRoundsEarly) scores.template round_into<T::kElement>(probabilities);
    if constexpr (T::kIsGeneral) {
      if (!T::kSharesKeys || group() == 0) options.add_to_gradients(slopes, visible);
      if (params_.changes.options.softcap > 0) softcap_slopes.apply(slopes);
    }
    slopes.template round_into<T::kElement>(rounded_slopes);
  }

  SPANATTN_DEVICE plan::CellBits visible_cells(const plan::TileVisit& visit) const {
    const int row = first_row_ + WarpTeam::rank() / 4;
    const plan::CellBits own_rows{{row >= 0 ? ~0U : 0U, row + 8 >= 0 ? ~0U : 0U}};
    return pattern_cells(params_.schedule, item(), visit, first_row_) & own_rows &
           plan::band_cells(visit, first_row_, WarpTeam::rank());
  }

  SPANATTN_DEVICE void stage_slopes(const Operand<kQueries>& slopes) {
    if (T::kSharesKeys && group() != 0) return;
    const uint32_t slot = shared_.slope_channel.slot(tile_);
    // Otherwise every warp was done with this slot before it published the tile before.
    if constexpr (kDqWaits) shared_.slope_channel.await_room(tile_);
#pragma unroll
    for (int step = 0; step < slopes.kSteps; ++step) {
      ptx::store_matrix(shared_.slopes[slot].matrix_address(warp_ * kWarpRows, step), slopes.steps[step]);
    }
  }

  // And whatever else the warp has staged.
  SPANATTN_DEVICE void publish_slopes() {
    publish_staged();
    shared_.slope_channel.filled[shared_.slope_channel.slot(tile_)].arrive_if(WarpTeam::rank() == 0);
  }

  // These are for the tile before tile_.
  SPANATTN_DEVICE void issue_dq(Dq& dq) {
    issue_transposed_product<T::kElement>(dq, shared_.slopes[shared_.slope_channel.slot(tile_ - 1)],
                                          kQueries > kGroupRows ? group() : 0, shared_.k,
                                          typename T::DqColumns{group_afresh()});
  }

  template <int kStillPending>
  SPANATTN_DEVICE void await_dq(Dq& dq) {
    ptx::wgmma_wait<kStillPending>();
    ptx::pin(dq.values);
    if constexpr (kDqWaits) shared_.slope_channel.release(tile_ - 1);
  }

  SPANATTN_DEVICE DqOutput<T> dq_output() const { return {params_, shared_, item(), tile_ - 1, warp_}; }

  SPANATTN_DEVICE static void add_dq(const DqOutput<T>& output, const Dq& dq) {
    output.stage(dq);
    publish_staged();
    output.add(dq);
  }

  SPANATTN_DEVICE void finish_keys() {
    shared_.key_channel.release(0);
    const KeyOutput<T> output(params_, shared_, item(), first_row_, warp_);
    if constexpr (T::kIsGeneral) {
      const float factor = params_.changes.options.dropout.factor;
      dv_.scale_rows({factor, factor});
    }
    output.store(dv_, typename T::DvColumns{group()}, params_.dv);
    dk_.scale_rows({params_.dk_scale, params_.dk_scale});
    output.store(dk_, typename T::DkColumns{group()}, params_.dk);
  }

  template <int kColumns>
  SPANATTN_DEVICE SharedRows<T::kBlockKeys, kColumns> own_rows(const SharedTile<T::kBlockKeys, kColumns>& tile) const {
    return {tile, (ptx::blur_lowest_bit(key_warp(), tile_) >> 2) * kGroupRows};
  }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.jobs[job_].item; }
  SPANATTN_DEVICE int key_warp() const { return T::kSharesKeys ? warp_ & 3 : warp_; }
  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  // The same, but seeming to change at each step: the compiler would otherwise keep some thirty descriptors of K and V
  // in registers across the loop.
  SPANATTN_DEVICE int group_afresh() const { return ptx::blur_lowest_bit(warp_, tile_) >> 2; }

  const BackwardParams& params_;
  BackwardShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  uint32_t job_ = 0;
  uint32_t tile_ = 0;
  int first_row_ = 0;  // among the item's keys; negative in the rows of zeros before them

  Dk dk_;
  Dv dv_;
};

}  // namespace spanattn::sm90

// The forward loop. A consumer warpgroup owns 64 rows of each job.
//
// A step issues one tile's scores S = Q K^T and the previous tile's O += P V together, and runs the softmax of S while
// the tensor cores are on the second product. Where jobs chain, the previous tile may be the previous job's last.
//
// A warpgroup's chain from one S to the next takes about as long as both warpgroups' products, so every cycle on it
// counts. Work goes where the warp would idle: behind the products' issue, and among the exponentials.
#pragma once

#include "cuda/kernels/sm90_forward/shared.cuh"
#include "cuda/tile/forward_options.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm90 {

template <class T>
class Consumer {
 public:
  SPANATTN_DEVICE Consumer(const ForwardParams& params, ForwardShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // One loop over jobs: with chained jobs in an inner one, ptxas no longer sees that the counters are uniform.
  SPANATTN_DEVICE void run() {
    if (group() == T::kGroups - 1) pass_turn();
    bool values_pending = false;  // the previous job's last
    for (;; ++job_) {
      const Job::Kind kind = take_job();
      if (values_pending && (tiles_left_ == 0 || params_.drains_jobs)) {
        drain(job_ - 1);
        values_pending = false;
      }
      if (tiles_left_ == 0) {
        if (kind == Job::kStop) break;
        sit_out();
        continue;
      }
      if (values_pending) {
        step<Step::kHandover>(kind);
      } else {
        step<Step::kFirst>(kind);
      }
#pragma unroll 1
      for (;;) {
        if (T::kRedoesTiles && is_outgrown_) redo_tile();
        if (tiles_left_ == 0) break;
        if constexpr (T::kSoleOption != SoleOption::kNone) {
          next_is_open_ ? step<Step::kOpen>() : step<Step::kGeneral>();
        } else if constexpr (T::kIsGeneral) {
          step<Step::kGeneral>();  // with all options, another copy of the step would be too long
        } else if (!next_is_open_) {
          step<Step::kMasked>();
        } else if (!T::kRedoesTiles || !softmax_.is_at_zero() || wary_tiles_ > 0) {
          step<Step::kOpen>();
        } else if (counts_rounding()) {
          steps_at_zero<Step::kCountedAtZero>();
        } else {
          steps_at_zero<Step::kOpenAtZero>();
        }
      }
      values_pending = T::kChainsJobs;
      if (!values_pending) drain(job_);
    }
    ptx::await_stores_read();
  }

 private:
  enum class Step : uint8_t {
    kFirst,          // a job's first tile, with nothing before it
    kHandover,       // a job's first tile, with the previous job's last
    kGeneral,        // any later tile of a general kernel
    kMasked,         // any later tile
    kOpen,           // a later tile that is known to need no mask
    kOpenAtZero,     // the same, with every anchor zero and no maxima: the main loop
    kCountedAtZero,  // the main loop of a call that needs gradients; a branch in it would slow both
  };

  // Redoing a tile holds up the whole block, for about as long as the maxima of this many tiles take all its warps.
  static constexpr int kWaryTiles = 128;

  // What a thread knows at a step's end, before the warp has voted.
  struct Findings {
    cuda::TileSums sums;
    bool next_is_open;
  };

  // Votes wait for each other, so the main loop has only one.
  template <Step kStep>
  SPANATTN_DEVICE void steps_at_zero() {
    Findings own;
    bool goes_on = false;
#pragma unroll 1
    do {
      own = step<kStep>();
      goes_on = !WarpTeam::any(own.sums.has_outgrown | !own.next_is_open);
      accept(tile_ - 1, own.sums, goes_on);
    } while (goes_on);
    next_is_open_ = WarpTeam::any(own.next_is_open);
    is_outgrown_ = WarpTeam::any(own.sums.has_outgrown);
    accept(tile_ - 1, own.sums, !is_outgrown_);
  }

  SPANATTN_DEVICE void accept(uint32_t tile, const cuda::TileSums& sums, bool condition) {
    if constexpr (T::kRedoesTiles) release_operands(tile, condition);
    if (condition) softmax_.add(sums);
  }

  template <Step kStep>
  SPANATTN_DEVICE Findings step(Job::Kind kind = Job::kFirstTry) {
    constexpr bool kOpensJob = kStep == Step::kFirst || kStep == Step::kHandover;
    constexpr bool kHasValues = kStep != Step::kFirst;
    constexpr bool kIsAtZero = kStep == Step::kOpenAtZero || kStep == Step::kCountedAtZero;
    constexpr bool kIsOpen = kStep == Step::kOpen || kIsAtZero;
    --tiles_left_;

    if constexpr (kOpensJob) shared_.q_channel.await(queries_++);
    if constexpr (kOpensJob && T::kQInRegisters) load_queries();
    shared_.k_channel.await(tile_);
    const plan::TileVisit& visit = shared_.visits[shared_.k_channel.stage(tile_)];
    plan::CellBits visible = plan::CellBits::all();
    // Before the products are issued, because it needs the scores' registers.
    if (!kIsOpen) visible = cells_of_pattern(visit);

    take_turn<Turns::kProducts>();
    issue_scores();
    if constexpr (kHasValues) issue_values();
    pass_turn<Turns::kProducts>();

    // Up to the first branch, ptxas fits this into the products' issue.
    if constexpr (kStep == Step::kCountedAtZero) softmax_.add_rounded(probabilities_);
    cuda::RowValues inverse_sums{};  // of the previous job, as is the next
    cuda::RowValues uncounted{};
    if constexpr (kStep == Step::kHandover) {
      const cuda::RowTotals totals = softmax_.template totals</*kHasExcess=*/false>();
      handed_totals() = totals;
      inverse_sums = totals.inverse_sum;
      uncounted = softmax_.own_excess();
    }
    if constexpr (kOpensJob) softmax_.start(kind == Job::kCareful, tiles_left_ == 0);
    const bool is_masked =
        kStep == Step::kMasked || ((kOpensJob || kStep == Step::kGeneral) && WarpTeam::any(visit.tests != 0));
    if (is_masked) visible = visible & plan::band_cells(visit, query_at(warp_ * kWarpRows), ptx::lane_afresh());
    const bool next_is_open = visit.next_is_open != 0;
    if constexpr (!kIsAtZero) next_is_open_ = WarpTeam::any(next_is_open);
    cuda::ForwardOptions<T::kSoleOption, T::kElement, T::kTileKeys, kIsOpen> options(
        params_.changes, shared_.jobs[job_].item, visit, query_at(first_row()), own_head());
    if constexpr (T::kIsGeneral) options.start();

    if constexpr (!T::kMayDrop && !kOpensJob && !kIsAtZero) count_rounding();
    if (kStep == Step::kHandover && counts_rounding())
      handed_totals().excess = softmax_.excess_with(probabilities_, uncounted, inverse_sums);

    take_turn<Turns::kSoftmax>();
    ptx::wgmma_wait<kHasValues ? 1 : 0>();
    ptx::pin(scores_.values);
    if constexpr (!T::kRedoesTiles) release_operands(tile_);
    if constexpr (T::kQInRegisters && kOpensJob) shared_.q_channel.release(0);

    // At the widest head the options need the probabilities' registers.
    constexpr bool kAwaitsValuesEarly = T::kIsGeneral && T::kSoleOption == SoleOption::kNone && T::kValueSize > 128;
    if constexpr (kHasValues && kAwaitsValuesEarly) await_values();
    if constexpr (T::kIsGeneral) {
      options.change(scores_);
      if (is_masked) scores_.hide_all_but(visible);
    }
    if (T::kRedoesTiles && kOpensJob && !is_masked) softmax_.anchor_on_open_tile(scores_, params_.scale);
    const bool follows = !T::kRedoesTiles || (!kIsAtZero && (softmax_.must_follow() || wary_tiles_ > 0));
    cuda::Rescale rescale;
    if (follows) {
      if (!kIsOpen && !T::kIsGeneral &&
          WarpTeam::any((visible.rows[0] & visible.rows[1]) != low_bits(T::kTileKeys / 4)))
        scores_.hide_all_but(visible);
      rescale = softmax_.follow(scores_, params_.scale);
      wary_tiles_ = rescale.is_needed ? kWaryTiles : greater(wary_tiles_ - 1, 0);
    }
    // Without a branch, so that it runs among the exponentials.
    if constexpr (T::kRedoesTiles && kStep == Step::kMasked) scores_.hide_all_but(visible);
    const cuda::TileSums sums = softmax_.template exponentiate<kIsAtZero>(scores_, params_.scale, [&] {
      if constexpr (T::kHoldsBackWait && kHasValues) hold_back_wait();
    });
    options.fill_gaps();
    ptx::pin(scores_.values);

    if constexpr (kHasValues && !kAwaitsValuesEarly) await_values();
    pass_turn<Turns::kSoftmax>();
    scores_.template round_into<T::kElement>(probabilities_);
    if constexpr (!kIsAtZero) {
      is_outgrown_ = !follows && WarpTeam::any(sums.has_outgrown);
      accept(tile_, sums, !is_outgrown_);
    }
    if constexpr (T::kMayDrop) {
      count_rounding();
      options.drop(probabilities_);
    }
    if (!kOpensJob && rescale.is_needed) out_.scale_rows(rescale.factor);
    if constexpr (kStep == Step::kHandover) finish_job</*kMayMerge=*/false>(job_ - 1, inverse_sums, handed_totals());
    if constexpr (kStep == Step::kFirst) out_ = {};
    if constexpr (kOpensJob) first_tile_ = tile_;
    ++tile_;
    return {sums, next_is_open};
  }

  // The last step's exponentials outgrew their type, and so lost its scores. The warp computes them again by itself,
  // and for a while looks at each tile's maxima first.
  SPANATTN_DEVICE void redo_tile() {
    const uint32_t stage = shared_.k_channel.stage(tile_ - 1);
    const plan::TileVisit& visit = shared_.visits[stage];
    const plan::CellBits visible =
        cells_of_pattern(visit) & plan::band_cells(visit, query_at(warp_ * kWarpRows), ptx::lane_afresh());
    scores_ = {};
    constexpr int kUnrolled = T::kQInRegisters ? T::kHeadSize / 16 : 1;
#pragma unroll kUnrolled
    for (int step = 0; step < T::kHeadSize / 16; ++step) {
      uint32_t loaded[4];
      if constexpr (!T::kQInRegisters)
        ptx::load_matrix(loaded, shared_.q.matrix_address(warp_ * kWarpRows, step, ptx::lane_afresh()));
      add_product_transposed_alone<T::kElement>(scores_, T::kQInRegisters ? q_.steps[step] : loaded, shared_.k[stage],
                                                step);
    }
    scores_.hide_all_but(visible);
    out_.scale_rows(softmax_.follow(scores_, params_.scale).factor);
    release_operands(tile_ - 1);
    softmax_.add(softmax_.exponentiate(scores_, params_.scale));
    scores_.template round_into<T::kElement>(probabilities_);
    is_outgrown_ = false;
    wary_tiles_ = kWaryTiles;
  }

  SPANATTN_DEVICE plan::CellBits cells_of_pattern(const plan::TileVisit& visit) const {
    if constexpr (!T::kHasPatterns) return plan::CellBits::all();
    return pattern_cells(params_.schedule, shared_.jobs[job_].item, visit, query_at(first_row()));
  }

  // What the tile's scores were computed from.
  SPANATTN_DEVICE void release_operands(uint32_t tile, bool condition = true) {
    shared_.k_channel.release(tile, condition);
    if constexpr (!T::kQInRegisters) shared_.q_channel.release(0, condition && tiles_left_ == 0);
  }

  // This is done while the tensor cores read the same registers, unless it must come before dropout.
  SPANATTN_DEVICE void count_rounding() {
    if (counts_rounding()) softmax_.add_rounded(probabilities_);
  }
  SPANATTN_DEVICE bool counts_rounding() const { return __builtin_expect(params_.has(cuda::kWeightExcess), 0); }

  // Ends a job that no other follows at once.
  SPANATTN_DEVICE void drain(uint32_t job) {
    issue_values();
    cuda::RowTotals totals = softmax_.template totals</*kHasExcess=*/T::kMayDrop>();
    // In a handover's order of sums, because timing decides which of the two ends a job.
    if (!T::kMayDrop && counts_rounding())
      totals.excess = softmax_.excess_with(probabilities_, softmax_.own_excess(), totals.inverse_sum);
    if (T::kIsGeneral || __builtin_expect(params_.changes.options.sinks.rows > 0, 0))
      totals.add_options(params_.changes.options, shared_.jobs[job].item, own_head(), params_.scale);
    await_values();
    finish_job</*kMayMerge=*/true>(job, totals.inverse_sum, totals);
  }

  // Sets tiles_left_, to 0 if the job has no rows for this warpgroup.
  SPANATTN_DEVICE Job::Kind take_job() {
    const Job& job = shared_.jobs.await(job_);
    const Job::Kind kind = job.kind;
    const int rows = job.item.region.queries.size();
    const int tiles = job.item.tile_count;
    tiles_left_ =
        WarpTeam::uniform(query_at(T::block_in_cluster() * T::kBlockQueries + group() * kGroupRows) < rows ? tiles : 0);
    return WarpTeam::uniform(kind);
  }

  SPANATTN_DEVICE void load_queries() {
#pragma unroll
    for (int step = 0; step < q_.kSteps; ++step) {
      ptx::load_matrix(q_.steps[step], shared_.q.matrix_address(warp_ * kWarpRows, step));
    }
  }

  SPANATTN_DEVICE void issue_scores() {
    const auto& keys = shared_.k[shared_.k_channel.stage(tile_)];
    if constexpr (T::kQInRegisters) {
      issue_product_transposed<T::kElement>(scores_, q_, keys);
    } else {
      // The compiler would keep Q's descriptors in registers across the loop, which not every kernel can spare.
      const int warp = T::kIsGeneral || T::kValueSize > 128 ? ptx::blur_lowest_bit(warp_, tile_) : warp_;
      const SharedRows<T::kBlockQueries, T::kHeadSize> queries{shared_.q, (warp >> 2) * kGroupRows};
      issue_product_transposed<T::kElement>(scores_, queries, keys);
    }
  }

  SPANATTN_DEVICE void issue_values() {
    shared_.v_channel.await(tile_ - 1);
    const bool adds = !T::kChainsJobs || tile_ - 1 != first_tile_;  // a handover has no time to clear the rows
    issue_product<T::kElement>(out_, probabilities_, shared_.v[shared_.v_channel.stage(tile_ - 1)], {}, adds);
  }

  // ptxas would move await_values() above most of the exponentials. This wait passes at once, but it has a branch.
  SPANATTN_DEVICE void hold_back_wait() {
#pragma unroll
    for (int n = 0; n < scores_.kCount / 2; ++n) ptx::pin(scores_.values[n]);
    shared_.v_channel.await(tile_ - 1);
  }

  SPANATTN_DEVICE void await_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(out_.values);
    ptx::pin(probabilities_.steps);
    shared_.v_channel.release(tile_ - 1);
  }

  // Stores the warp's rows, or asks for a careful second try if any is not finite: values beyond 1e18 can overflow
  // under a low anchor. Each row is stored exactly once.
  template <bool kMayMerge>
  SPANATTN_DEVICE void finish_job(uint32_t count, cuda::RowValues inverse_sums, const cuda::RowTotals& totals) {
    // The job is read first, since each read of shared memory waits behind the other warpgroup's products.
    const Job& job = shared_.jobs[count];
    const WarpOutput<T> output(params_, job.item, first_row());
    out_.scale_rows(inverse_sums);
    const bool is_known_finite = WarpOutput<T>::stage(out_, out_buffer()) || !T::kRedoesTiles;
    if (!WarpTeam::any(!is_known_finite | !output.is_plain() | (job.warps != Job::kAllWarps))) {
      output.store_plain(out_buffer());
      if (!output.has_rest()) return release_job(count);
    } else if (!accepts_rows(count, output, is_known_finite) ||
               !output.template store_rows<kMayMerge>(out_, totals, out_buffer())) {
      return release_job(count);
    }
    output.store_rest(out_, totals);
    release_job(count);
  }

  // False if an earlier try has stored the warp's rows, or if this one has overflowed, which it then reports.
  SPANATTN_DEVICE bool accepts_rows(uint32_t count, const WarpOutput<T>& output, bool is_known_finite) {
    const Job& job = shared_.jobs[count];
    const int warp = ptx::blur_lowest_bit(cluster_warp(), count);  // or its bit would be kept in a register
    const bool has_overflowed = T::kRedoesTiles && WarpTeam::any(!is_known_finite) && !output.is_finite(out_);
    if (has_overflowed && WarpTeam::any(job.kind == Job::kFirstTry)) {
      if (ptx::is_elected()) shared_.jobs.report_failure(count, warp);
      return false;
    }
    return WarpTeam::any((job.warps >> warp & 1) != 0);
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

  SPANATTN_DEVICE void release_job(uint32_t count) {
    __syncwarp();
    shared_.jobs.release(count, WarpTeam::member() == 0);
  }

  // Named barrier 1 + g is warpgroup g's turn: it waits there, and the warpgroup before it arrives.
  template <Turns kAt = T::kTurns>
  SPANATTN_DEVICE void take_turn() const {
    if constexpr (kAt == T::kTurns && kAt != Turns::kNone) ptx::sync_named(1 + group(), 256);
  }
  template <Turns kAt = T::kTurns>
  SPANATTN_DEVICE void pass_turn() const {
    if constexpr (kAt == T::kTurns && kAt != Turns::kNone) ptx::arrive_named(1 + (group() + 1) % T::kGroups, 256);
  }

  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  SPANATTN_DEVICE int cluster_warp() const { return T::block_in_cluster() * T::kConsumerWarps + warp_; }
  SPANATTN_DEVICE int first_row() const { return cluster_warp() * kWarpRows; }
  SPANATTN_DEVICE int query_at(int row) const { return T::kPacksHeads ? params_.schedule.packed.query_at(row) : row; }
  SPANATTN_DEVICE int own_head() const { return params_.schedule.packed.head_at(first_row()); }
  SPANATTN_DEVICE cuda::RowTotals& handed_totals() const { return shared_.totals[warp_][ptx::lane_afresh() / 4]; }
  SPANATTN_DEVICE auto& out_buffer() const { return shared_.out[T::kOutPanels > 0 ? warp_ : 0]; }

  const ForwardParams& params_;
  ForwardShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  // How many of each this warp has begun: the counts of the channels.
  uint32_t job_ = 0;
  uint32_t queries_ = 0;
  uint32_t tile_ = 0;
  uint32_t first_tile_ = 0;  // of the job
  int tiles_left_ = 0;
  bool next_is_open_ = false;
  bool is_outgrown_ = false;
  int wary_tiles_ = 0;  // that are yet to be followed, in this job or the next

  Operand<T::kHeadSize> q_;
  Accumulator<T::kTileKeys> scores_;
  Operand<T::kTileKeys> probabilities_;
  Accumulator<T::kValueSize> out_;
  cuda::RowSoftmax<T::kElement, !T::kRedoesTiles> softmax_;
};

}  // namespace spanattn::sm90

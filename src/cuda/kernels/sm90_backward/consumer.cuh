// The backward loop. A consumer warpgroup owns 64 keys, and keeps their dK and dV in registers over all query tiles and
// query heads, so those sum in one order.
//
// Scores are transposed, keys by queries, so that P and dS feed dV += P dO and dK += dS Q from registers.
// For dQ = dS^T K the warpgroups exchange dS through shared memory and take half of dQ each. That product runs a step
// late, so neither waits for the other, and one's exponentials fall under the other's products.
#pragma once

#include "cuda/kernels/sm90_backward/dq.cuh"
#include "cuda/kernels/sm90_backward/output.cuh"
#include "cuda/pipeline/relay.cuh"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/sink_remainders.cuh"

namespace spanattn::sm90 {

template <class T>
class BackwardConsumer {
 public:
  SPANATTN_DEVICE BackwardConsumer(const BackwardParams& params, BackwardShared<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SPANATTN_DEVICE void run() {
    uint32_t tickets = 0;
    for (int member = 0; shared_.await_job(job_); ++job_) {
      if (member == 0) {
        dk_ = {};
        dv_ = {};
        shared_.key_channel.await(tickets++);
      }
      first_row_ = key_warp() * kWarpRows - WarpTeam::uniform(T::empty_rows(item()));
      if constexpr (kMendsSinks) {
        holds_first_key_ = WarpTeam::any(item().region.queries.begin == item().sequence.whole_queries.begin &&
                                         first_row_ <= 0 && first_row_ > -kWarpRows);
      }
      if constexpr (T::kAddsDropout) dropout_ = {params_.changes, item(), first_row_};
      const int tiles = WarpTeam::uniform(item().tile_count) * params_.job_heads;
      Dq dq;
      if (tiles > 0) {
        if (params_.last_steps == 0 || tiles == params_.job_heads) mend_first_queries();
        await_tile();
        if (misses_tile()) {
          sit_out<false>();
        } else {
          step<false>();
        }
        later_steps(tiles - 1);
        await_ds();
        issue_dq(dq);
        await_dq<0>(dq);
      }
      if (++member == params_.ticket_jobs) {
        member = 0;
        finish_keys(tile_ - (tiles > 0 ? 1 : 0));
      }
      if (tiles > 0) {
        dq_output().await_room(tile_ - 1);
        __syncwarp();
        stage_dq(dq, writes_direct());
      }
      __syncwarp();
      shared_.job_channel.release(job_, true, lane_);
    }
  }

 private:
  static constexpr int kQueries = T::kTileQueries;
  using Scores = Accumulator<kQueries>;
  using Dq = typename DqOutput<T>::Rows;
  using Dk = Accumulator<T::DkColumns::kCount>;
  using Dv = Accumulator<T::DvColumns::kCount>;
  using Notes = QueryTileNotes<kQueries>;
  using Numbers = cuda::ColumnNumbers<kQueries>;

  // Two products share the tensor cores' queue only if their fragments fit these registers.
  static constexpr int kFreeRegisters = 192 - Dk::kCount - Dv::kCount;
  static constexpr bool kDpWaits = 2 * Scores::kCount > kFreeRegisters;
  static constexpr bool kDqWaits = Scores::kCount + Dq::kCount > kFreeRegisters;
  static constexpr bool kRoundsEarly = kDpWaits || T::kIsGeneral;               // and so forms dS from the rounded P
  static constexpr bool kReadsAhead = !kRoundsEarly && kQueries == kGroupRows;  // the statistics, into 16 registers
  // Before the products, whose operands the stores would wait behind. Elsewhere dV may start before dS is known.
  static constexpr bool kStagesDsFirst = kReadsAhead && !T::kSplitsRoles;
  // The other kernels have no register for it.
  static constexpr bool kAddsRemainders = T::kElement == Element::kBfloat16 && T::kIsLean && kQueries == kGroupRows;
  // See sink_remainders.cuh. It would gain little where dS comes from the rounded P.
  static constexpr bool kMendsSinks =
      T::kElement == Element::kBfloat16 && T::kIsLean && !kRoundsEarly && !T::kSplitsRoles;
  static_assert(T::kIsLean || T::kSplitsRoles || !kDpWaits);
  static_assert(T::kSplitsRoles ? !T::kAddsDropout : !T::kAddsSoftcap);

  // A branch inside the main loop costs it about 3%, so the rare cases stay outside.
  SPANATTN_DEVICE void later_steps(int left) {
    if (writes_direct()) {
#pragma unroll 1
      for (; left > 0; --left) step<true, /*kWritesDq=*/true>();
      return;
    }
#pragma unroll 1
    while (left > 0) {
      int stop = T::kCanSweep ? params_.last_steps : 0;
      if (left <= stop) {  // a sweep ends at each head's first queries
        mend_first_queries();
        await_tile();
        stop = left - 1;
        if (misses_tile()) {
          sit_out<true>();
          left = stop;
        }
      }
#pragma unroll 1
      for (; left > stop; --left) step<true>();
    }
  }

  SPANATTN_DEVICE bool writes_direct() const { return T::kDirectSlabs > 0 && dq_output().is_owner(item()); }

  SPANATTN_DEVICE void await_tile() {
    shared_.query_channel.await(tile_);
    flags_ = shared_.notes[shared_.query_channel.stage(tile_)].visit.flags;
  }

  // Under a causal mask the second warpgroup's keys come after all of a job's first queries.
  SPANATTN_DEVICE bool misses_tile() const {
    if constexpr (T::kSharesKeys || kQueries > kGroupRows) return false;
    const int group_row = first_row_ - (warp_ & 3) * kWarpRows;
    return WarpTeam::any(kQueries - group_row <= shared_.notes[shared_.query_channel.stage(tile_)].visit.lower);
  }

  // A causal sequence's first queries see so few keys that their P is near 1. Summed over a key head's query heads, its
  // rounding to bfloat16 would be the largest error in dV.
  SPANATTN_DEVICE bool owns_first_keys() const {
    return WarpTeam::any(params_.schedule.heads_per_key_head.value() > 1 && params_.schedule.pattern.empty() &&
                         item().region.queries.begin == item().sequence.whole_queries.begin);
  }

  SPANATTN_DEVICE void mend_first_queries() {
    if (!kAddsRemainders || (T::kSplitsRoles && group() != 0) || !owns_first_keys()) return;
    await_tile();
    if (WarpTeam::any(flags_ == Notes::kIsMasked)) add_remainders();
  }

  // Adds to dV what the step will lose by that rounding.
  SPANATTN_DEVICE void add_remainders() {
    const uint32_t stage = shared_.query_channel.stage(tile_);
    const Notes& notes = shared_.notes[stage];
    Scores scores;
    issue_product_transposed<T::kElement>(scores, own_rows(shared_.k), shared_.q[stage]);
    ptx::wgmma_wait<0>();
    ptx::pin(scores.values);
    exponentiate(scores, notes.offset.own(ptx::lane_afresh()));
    scores.hide_all_but(plan::band_cells(notes.visit, first_row_, ptx::lane_afresh()), 0);
    Operand<kQueries> rounded;
    scores.template round_into<T::kElement>(rounded);
    for_each_index([&](int n) { scores.values[n] -= rounded.template at<T::kElement>(n); });
    scores.template round_into<T::kElement>(rounded);
    issue_product<T::kElement>(dv_, rounded, shared_.dout[stage], dv_columns());
    if constexpr (T::kSplitsRoles) issue_product<T::kElement>(dk_, rounded, shared_.dout[stage], dk_columns());
    ptx::wgmma_wait<0>();
    if constexpr (T::kSplitsRoles) ptx::pin(dk_.values);
    ptx::pin(dv_.values);
    ptx::pin(rounded.steps);
  }

  SPANATTN_DEVICE void exponentiate(Scores& scores, const Numbers& offset) const {
    const float scale = params_.scale.sign * params_.scale.base2;
    for_each_index([&](int n) { scores.values[n] = ptx::exp2(fmaf(scores.values[n], scale, -offset[n])); });
  }

  // In place of a step.
  template <bool kOwesDq>
  SPANATTN_DEVICE void sit_out() {
    if constexpr (kOwesDq) {
      Dq dq;
      await_ds();
      issue_dq(dq);
      dq_output().await_room(tile_ - 1);
      await_dq<0>(dq);
      stage_dq(dq, /*writes=*/false);
    }
    owed_padding_ = padding_of(shared_.notes[shared_.query_channel.stage(tile_)].visit);
    await_ds_room();
    stage_ds({});
    publish_ds();
    shared_.query_channel.release(tile_++);
    next_is_loaded_ = false;
  }

  // See DqOutput::stage.
  SPANATTN_DEVICE static Interval padding_of(const plan::TileVisit& visit) {
    return {visit.first_key - visit.columns.begin, visit.first_key};
  }

  template <bool kOwesDq, bool kWritesDq = false>
  SPANATTN_DEVICE void step() {
    if (kOwesDq && !next_is_loaded_) await_tile();
    const uint32_t stage = shared_.query_channel.stage(tile_);
    Operand<kQueries> probabilities;
    Operand<kQueries> ds;
    if constexpr (T::kSplitsRoles) {
      find_weights_of_role(stage, ds);
    } else {
      find_ds<kOwesDq>(stage, probabilities, ds);
    }

    Dq dq;
    if constexpr (kStagesDsFirst) stage_ds(ds);
    if constexpr (kOwesDq && !kDqWaits) issue_dq(dq);
    issue_product<T::kElement>(dv_, T::kSplitsRoles ? ds : probabilities, dv_source(stage), dv_columns());
    if constexpr (!kStagesDsFirst) stage_ds(ds);
    issue_product<T::kElement>(dk_, ds, dk_source(stage), dk_columns());
    // These reads wait behind the products' operands, so they come when no product or exponential waits for them.
    next_is_loaded_ = shared_.query_channel.is_filled(tile_ + 1);
    if constexpr (kOwesDq && !kDqWaits) await_dq<2>(dq);
    publish_ds();
    if constexpr (kOwesDq && !kDqWaits) stage_dq(dq, kWritesDq);
    if (next_is_loaded_) flags_ = shared_.notes[shared_.query_channel.stage(tile_ + 1)].visit.flags;
    const Interval padding = padding_of(shared_.notes[stage].visit);

    ptx::wgmma_wait<0>();
    ptx::pin(dk_.values);
    ptx::pin(dv_.values);
    if constexpr (!T::kSplitsRoles) ptx::pin(probabilities.steps);
    ptx::pin(ds.steps);
    if constexpr (kOwesDq && kDqWaits) {
      await_ds();
      issue_dq(dq);
    }
    __syncwarp();
    shared_.query_channel.release(tile_, true, lane_);
    if constexpr (kOwesDq && kDqWaits) {
      dq_output().await_room(tile_ - 1);
      await_dq<0>(dq);
      stage_dq(dq, kWritesDq);
    }
    ++tile_;
    owed_padding_ = padding;
  }

  // P, as dropout leaves it, and dS = P (dP - delta).
  template <bool kOwesDq>
  SPANATTN_DEVICE void find_ds(uint32_t stage, Operand<kQueries>& probabilities, Operand<kQueries>& rounded_ds) {
    const Notes& notes = shared_.notes[stage];
    const bool is_masked = WarpTeam::any((flags_ & Notes::kIsMasked) != 0) || first_row_ < 0;
    const bool has_peaks = WarpTeam::any((flags_ & Notes::kHasPeaks) != 0);
    plan::CellBits visible = plan::CellBits::all();
    if (is_masked) visible = visible_cells(notes.visit);
    Numbers offset;
    if constexpr (kReadsAhead) offset = notes.offset.own(lane());

    Scores scores;
    issue_product_transposed<T::kElement>(scores, own_rows(shared_.k), shared_.q[stage]);
    Scores ds;  // dP, then dS
    const auto issue_dp = [&] {
      issue_product_transposed<T::kElement>(ds, own_rows(shared_.v), shared_.dout[stage], /*adds=*/kDpWaits);
    };
    if constexpr (!kDpWaits && T::kIsLean) issue_dp();

    const cuda::FragmentOptions<kQueries> options(params_.changes, item(), notes.visit, first_row_);
    plan::CellBits kept;
    if (T::kIsGeneral && options.drops()) kept = options.template kept</*kByKeys=*/true>();
    if constexpr (T::kAddsDropout) {
      kept = dropout_.kept(notes.visit, lane());
      issue_dp();  // the draws needed its registers
    }
    ptx::wgmma_wait<kDpWaits || T::kIsGeneral ? 0 : 1>();
    ptx::pin(scores.values);

    auto& softcap_derivatives = shared_.buffers[0][warp_].softcap_derivatives;
    if constexpr (T::kIsGeneral) {
      if (params_.changes.options.softcap > 0) dq_output().await_room(tile_ - (kOwesDq ? 1 : 0));
      options.change(scores, [&](int step, const auto& matrix) { softcap_derivatives.keep(step, matrix); });
      issue_dp();  // the options needed its registers
    }
    if (has_peaks) subtract_peaks(scores, notes);
    if constexpr (!kReadsAhead) offset = notes.offset.own(kDpWaits ? lane_ : lane());  // either other way spills
    const bool dq_may_start =
        kOwesDq && !kDqWaits && (shared_.ds_channel.is_filled(tile_ - 1) & dq_output().has_room(tile_ - 1));
    exponentiate(scores, offset);
    Numbers delta;
    if constexpr (kReadsAhead) delta = notes.delta.own(lane());
    if (is_masked) scores.hide_all_but(visible, 0);
    if constexpr (T::kAddsDropout) scores.negate_all_but(kept);  // selecting from P and from dP would spill
    ptx::pin(scores.values);
    if constexpr (kRoundsEarly) {
      scores.template round_into<T::kElement>(probabilities);
      ptx::pin(probabilities.steps);
    }
    if constexpr (kDpWaits) {
      // With no registers to keep delta in, the product starts from it.
      const Numbers start = notes.delta.own(lane_);
      for_each_index([&](int n) { ds.values[n] = -start[n] * (1 / T::kProbabilityUnit); });
      issue_dp();
    }
    if constexpr (T::kIsGeneral) delta = notes.delta.own(lane());

    // Here, since ptxas scatters the registers of what straddles a wait.
    if (kOwesDq && !kDqWaits && !dq_may_start) {
      await_ds();
      dq_output().await_room(tile_ - 1);
    }
    ptx::wgmma_wait<0>();
    ptx::pin(ds.values);
    await_ds_room();
    if (T::kIsGeneral && options.drops()) ds.hide_all_but(kept, 0);
    const float factor = value_factor();
    if constexpr (!kReadsAhead && !kRoundsEarly) delta = notes.delta.own(lane());
    for_each_index([&](int n) {
      const float probability = kRoundsEarly ? probabilities.template at<T::kElement>(n) : scores.values[n];
      const float dp = !T::kAddsDropout || probability > 0 ? ds.values[n] : 0;
      ds.values[n] =
          (T::kAddsDropout ? fabsf(probability) : probability) * (kDpWaits ? dp * factor : fmaf(dp, factor, -delta[n]));
    });
    if (T::kIsGeneral && options.drops()) probabilities.clear_all_but(kept);
    if constexpr (!kRoundsEarly)
      scores.template round_into<T::kElement, /*kClearsNegatives=*/T::kAddsDropout>(probabilities);
    if constexpr (T::kIsGeneral) {
      if (!T::kSharesKeys || group() == 0) options.add_to_gradients(ds, visible);
      if (params_.changes.options.softcap > 0) softcap_derivatives.apply(ds);
    }
    ds.template round_into<T::kElement>(rounded_ds);
    if (kMendsSinks && __builtin_expect(holds_first_key_, 0) && cuda::has_sink(probabilities))
      mend_sink(stage, ds, rounded_ds);
  }

  // Under an anchor of zero the forward pass also rounded the sink's weight. That moved delta, which divides the sink's
  // dS by 1 + excess. The excess comes from global memory, for want of room.
  SPANATTN_DEVICE void mend_sink(uint32_t stage, Scores& ds, const Operand<kQueries>& rounded) {
#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step) {
      ptx::forget_memory();  // one step's loads at a time
      const QueryTileVisit& visit = shared_.notes[stage].visit;
      const int query = 16 * step + ptx::lane_afresh() % 16 - visit.columns.begin;
      const float lanes_excess = visit.statistics[greater(query, 0)].excess;
      float* exact = ds.values + 8 * step;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int column = 2 * (ptx::lane_afresh() % 4) + cuda::column_of(n / 4 * 2 + n % 2);
        exact[n] = fmaf(exact[n], WarpTeam::broadcast(lanes_excess, column), exact[n]);
        ptx::pin(exact[n]);
      }
      cuda::add_remainders(dk_, exact, rounded.steps[step], [&](uint32_t (&matrix)[4], int n) {
        ptx::load_matrix_transposed(matrix, shared_.q[stage].matrix_address(16 * step, n, ptx::lane_afresh()));
      });
    }
  }

  // P for the first warpgroup, which leaves it where dS will be, times any softcap's derivative; dS for the second.
  SPANATTN_DEVICE void find_weights_of_role(uint32_t stage, Operand<kQueries>& weights) {
    const Notes& notes = shared_.notes[stage];
    const bool is_masked = group() == 0 && (WarpTeam::any((flags_ & Notes::kIsMasked) != 0) || first_row_ < 0);
    plan::CellBits visible = plan::CellBits::all();
    if (is_masked) visible = visible_cells(notes.visit);
    Scores values;
    issue_product_transposed<T::kElement>(values, own_rows(by_role(shared_.k, shared_.v)),
                                          by_role(shared_.q[stage], shared_.dout[stage]));
    const Numbers numbers = (group() == 0 ? notes.offset : notes.delta).own(lane());
    await_ds_room();
    ptx::wgmma_wait<0>();
    ptx::pin(values.values);

    // The first warpgroup may be a tile ahead, so each pair of warps has two barriers.
    const int barrier = 1 + 2 * key_warp() + static_cast<int>(tile_ % 2);
    if (group() == 0) {
      Operand<kQueries> derivatives;
      if constexpr (T::kAddsSoftcap) {
        cuda::cap_scores(params_.changes, values, [&](int step, const auto& matrix) {
          for (int n = 0; n < 4; ++n) derivatives.steps[step][n] = matrix[n];
        });
      }
      if (WarpTeam::any((flags_ & Notes::kHasPeaks) != 0)) subtract_peaks(values, notes);
      exponentiate(values, numbers);
      if (is_masked) values.hide_all_but(visible, 0);
      values.template round_into<T::kElement>(weights);
      if constexpr (T::kAddsSoftcap)
        for_each_index([&](int n) { values.values[n] *= derivatives.template at<Element::kFloat16>(n); });
      for_each_matrix([&](uint32_t address, int step) {
        uint32_t matrix[4];
        values.template round_step<T::kElement>(step, matrix);
        ptx::store_matrix(address, T::kAddsSoftcap ? matrix : weights.steps[step]);
      });
      ptx::arrive_named(barrier, 2 * cuda::kWarpSize);
    } else {
      ptx::sync_named(barrier, 2 * cuda::kWarpSize);
      for_each_matrix([&](uint32_t address, int step) { ptx::load_matrix(weights.steps[step], address); });
      for_each_index([&](int n) {
        values.values[n] = weights.template at<T::kElement>(n) * fmaf(values.values[n], value_factor(), -numbers[n]);
      });
      values.template round_into<T::kElement>(weights);
    }
  }

  template <class Tile>
  SPANATTN_DEVICE const Tile& by_role(Tile& first, Tile& second) const {
    return group_afresh() == 0 ? first : second;
  }

  // With roles, dv_ and dk_ are the two halves of the warpgroup's one gradient.
  SPANATTN_DEVICE const auto& dv_source(uint32_t stage) const {
    if constexpr (T::kSplitsRoles) return by_role(shared_.dout[stage], shared_.q[stage]);
    return shared_.dout[stage];
  }
  SPANATTN_DEVICE const auto& dk_source(uint32_t stage) const {
    if constexpr (T::kSplitsRoles) return dv_source(stage);
    return shared_.q[stage];
  }
  SPANATTN_DEVICE typename T::DvColumns dv_columns() const { return {T::kSplitsRoles ? 0 : group()}; }
  SPANATTN_DEVICE typename T::DkColumns dk_columns() const { return {T::kSplitsRoles ? 1 : group()}; }

  SPANATTN_DEVICE void subtract_peaks(Scores& scores, const Notes& notes) const {
    const Numbers peak = notes.peak.own(lane());
    for_each_index([&](int n) { scores.values[n] -= peak[n]; });
  }

  template <class Visit>
  SPANATTN_DEVICE static void for_each_index(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < Scores::kCount; ++n) visit(n);
  }

  SPANATTN_DEVICE plan::CellBits visible_cells(const plan::TileVisit& visit) const {
    return plan::CellBits::of_rows({-first_row_, plan::kMaxTokens}, lane()) &
           pattern_cells(params_.schedule, item(), visit, first_row_) & plan::band_cells(visit, first_row_, lane());
  }

  // Unless dQ waits, every warp was done with the stage before it published the tile before.
  SPANATTN_DEVICE void await_ds_room() const {
    if constexpr (kDqWaits) shared_.ds_channel.await_room(tile_);
  }

  SPANATTN_DEVICE void stage_ds(const Operand<kQueries>& ds) {
    if (T::kSharesKeys && group() == 0) return;
    for_each_matrix([&](uint32_t address, int step) { ptx::store_matrix(address, ds.steps[step]); });
  }

  // Of the warp's rows of the tile's dS.
  template <class Visit>
  SPANATTN_DEVICE void for_each_matrix(const Visit& visit) const {
    const auto& ds = shared_.ds[shared_.ds_channel.stage(tile_)];
#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step)
      visit(ds.matrix_address(key_warp() * kWarpRows, step, lane()), step);
  }

  SPANATTN_DEVICE void publish_ds() {
    publish_staged();
    shared_.ds_channel.filled[shared_.ds_channel.stage(tile_)].arrive_if(lane_ == 0);
  }

  // These are for the tile before tile_.
  SPANATTN_DEVICE void await_ds() const { shared_.ds_channel.await(tile_ - 1); }

  SPANATTN_DEVICE void issue_dq(Dq& dq) {
    issue_transposed_product<T::kElement>(dq, shared_.ds[shared_.ds_channel.stage(tile_ - 1)],
                                          kQueries > kGroupRows ? group() : 0, shared_.k,
                                          typename T::DqColumns{group_afresh()});
  }

  template <int kStillPending>
  SPANATTN_DEVICE void await_dq(Dq& dq) {
    ptx::wgmma_wait<kStillPending>();
    ptx::pin(dq.values);
    if constexpr (kDqWaits) shared_.ds_channel.release(tile_ - 1, true, lane_);
  }

  SPANATTN_DEVICE DqOutput<T> dq_output() const { return {params_, shared_, warp_}; }
  SPANATTN_DEVICE void stage_dq(const Dq& dq, bool writes) const {
    dq_output().stage(dq, item(), owed_padding_, lane(), writes);
  }

  SPANATTN_DEVICE void finish_keys(uint32_t next_staged_tile) {
    shared_.key_channel.release(0);
    dq_output().await_room(next_staged_tile);
    const cuda::RelayLeg leg(params_, item());
    KeyOutput<T> output(params_, shared_, item(), first_row_, warp_, leg.await_turn(T::kConsumerWarps));
    const bool is_piece = T::kCanCut && WarpTeam::any(item().result >= 0);
    if (is_piece) output.aim_at(item().result);
    const bool both_are_dk = T::kSplitsRoles && group() == 1;
    const bool both_are_dv = T::kSplitsRoles && group() == 0;
    const auto store = [&](auto& sums, auto columns, bool is_dk) {
      const float factor = is_dk ? params_.dq.scale : value_factor();
      sums.scale_rows({factor, factor});
      const TokenTensor& dk = is_piece ? params_.dk_results : params_.dk;
      const TokenTensor& dv = is_piece ? params_.dv_results : params_.dv;
      output.store(sums, columns, is_dk ? dk : dv);
    };
    store(dv_, dv_columns(), both_are_dk);
    store(dk_, dk_columns(), !both_are_dv);
    leg.pass_turn();
  }

  SPANATTN_DEVICE float value_factor() const {
    return T::kIsGeneral || T::kAddsDropout ? params_.value_factor : T::kProbabilityUnit;
  }

  template <int kColumns>
  SPANATTN_DEVICE SharedRows<T::kBlockKeys, kColumns> own_rows(const SharedTile<T::kBlockKeys, kColumns>& tile) const {
    return {tile, (ptx::blur_lowest_bit(key_warp(), tile_) >> 2) * kGroupRows};
  }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.job(job_).item; }
  // Seems to change at each step, so that the addresses made from it are not all kept in registers.
  SPANATTN_DEVICE int lane() const { return ptx::blur_lowest_bit(lane_, tile_); }
  SPANATTN_DEVICE int key_warp() const { return T::kSharesKeys ? warp_ & 3 : warp_; }
  SPANATTN_DEVICE int group() const { return warp_ >> 2; }
  // The same, but seeming to change at each step: the compiler would otherwise keep some thirty descriptors of K and V
  // in registers across the loop.
  SPANATTN_DEVICE int group_afresh() const { return ptx::blur_lowest_bit(warp_, tile_) >> 2; }

  const BackwardParams& params_;
  BackwardShared<T>& shared_;
  int warp_;  // among the block's consumer warps

  // By a shuffle, or ptxas would read the special register at each use, which takes as long as a load.
  int lane_ = WarpTeam::broadcast(WarpTeam::member(), WarpTeam::member());

  bool next_is_loaded_ = false;
  bool holds_first_key_ = false;  // of the sequence
  uint32_t flags_ = 0;            // of the notes
  uint32_t job_ = 0;
  uint32_t tile_ = 0;
  int first_row_ = 0;  // among the item's keys; negative in the rows of zeros before them

  Interval owed_padding_;  // of the tile whose dQ is owed

  cuda::KeyDropout<kQueries> dropout_;
  Dk dk_;
  Dv dv_;
};

}  // namespace spanattn::sm90

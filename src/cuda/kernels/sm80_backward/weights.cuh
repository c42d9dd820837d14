// A pair's part of P and of dS = P (dP - delta). The warp with dV finds the first, and leaves it in shared memory for
// the warp with dK to find the second. Each so has the left side of its own gradient's product in registers.
//
// Dropout negates the cells of P that it drops, and softcap leaves its derivative where dS will be.
#pragma once

#include "cuda/kernels/sm80_backward/shared.cuh"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/sink_remainders.cuh"

namespace spanattn::sm80 {

template <class T>
SPANATTN_DEVICE float value_factor(const cuda::BackwardParams& params) {
  return T::kIsGeneral ? params.value_factor : T::kProbabilityUnit;
}

template <class T>
class WarpWeights {
 public:
  using Tile = typename T::Job::Tile;
  using Rounded = cuda::Operand<T::kTileQueries>[T::kKeyFragments];

  SPANATTN_DEVICE WarpWeights(const cuda::BackwardParams& params, BackwardShared<T>& shared, const QueryStage<T>& stage,
                              Tile tile)
      : params_(params), shared_(shared), stage_(stage), tile_(tile) {}

  // As dropout leaves them.
  SPANATTN_DEVICE void find_probabilities(bool has_peaks, Rounded& probabilities) const {
    const bool is_masked = tile_.tests != 0 || item().region.queries.size() < T::kBlockKeys;
    plan::CellBits visible[kFragments];
#pragma unroll 1
    for (int m = 0; m < (is_masked ? kFragments : 0); ++m) {
      const plan::CellBits cells = visible_cells(params_.schedule, item(), shared_.job.visit(tile_), T::first_key(m));
      unrolled<kFragments>([&](int own) { visible[own] = own == m ? cells : visible[own]; });
    }

    Scores scores[kFragments] = {};
    multiply<T::kElement, T::kHeadSize>(scores, part_of(shared_.k, T::first_key()).left(),
                                        part_of(stage_.q, 0).right_transposed());
    if constexpr (T::kIsGeneral) unrolled<kFragments>([&](int m) { change(m, scores[m]); });
    if (has_peaks) subtract_peaks(scores);
    const float scale = params_.scale.sign * params_.scale.base2;
    unrolled<kSteps>([&](int step) {
      const auto offset = own(stage_.offset, step);
      unrolled<8 * kFragments>([&](int n) {
        float& score = scores[n / 8].values[8 * step + n % 8];
        score = ptx::exp2(fmaf(score, scale, -offset[n % 8]));
      });
    });
    if (is_masked) unrolled<kFragments>([&](int m) { scores[m].hide_all_but(visible[m], 0); });

    unrolled<kFragments>([&](int m) {
      plan::CellBits kept;
      if (drops()) {
        kept = options(m).template kept</*kByKeys=*/true>();
        scores[m].for_each([&](float& p, int row, int bit) { p = (kept.rows[row] >> bit & 1) != 0 ? p : -p; });
      }
      scores[m].template round_into<T::kElement>(probabilities[m]);
      unrolled<kSteps>([&](int step) { weights(0).store(probabilities[m].steps[step], m, step); });
      if (drops()) probabilities[m].clear_all_but(kept);
    });
  }

  template <class AwaitProbabilities>
  SPANATTN_DEVICE void find_ds(const AwaitProbabilities& await_probabilities, Rounded& rounded) const {
    Scores ds[kFragments] = {};  // dP, then dS
    multiply<T::kElement, T::kValueSize>(ds, part_of(shared_.v, T::first_key()).left(),
                                         part_of(stage_.dout, 0).right_transposed());
    await_probabilities();
    plan::CellBits weighty[kFragments];
    unrolled<kSteps>([&](int step) {
      const auto delta = own(stage_.delta, step);
      unrolled<kFragments>([&](int m) {
        for_each_weight<T::kElement>(0, m, step, [&](float p, int n) {
          float& cell = ds[m].values[8 * step + n];
          if (T::kIsGeneral && signbit(p)) cell = 0;
          cell = (T::kIsGeneral ? fabsf(p) : p) * fmaf(cell, value_factor<T>(params_), -delta[n]);
          if (T::kIsGeneral && p != 0) weighty[m].rows[n / 2 % 2] |= 1U << (4 * step + n / 4 * 2 + n % 2);
        });
      });
    });
    unrolled<kFragments>([&](int m) {
      if constexpr (T::kIsGeneral) options(m).add_to_gradients(ds[m], weighty[m]);
      if (T::kIsGeneral && params_.changes.options.softcap > 0) {
        unrolled<kSteps>([&](int step) {
          for_each_weight<Element::kFloat16>(
              T::kDsStep, m, step, [&](float derivative, int n) { ds[m].values[8 * step + n] *= derivative; });
        });
        __syncwarp();
      }
      ds[m].template round_into<T::kElement>(rounded[m]);
      unrolled<kSteps>([&](int step) { weights(T::kDsStep).store(rounded[m].steps[step], m, step); });
    });
  }

  // See sink_remainders.cuh. By a warp with dK, after its product. Before that there are no registers for it, and P was
  // rounded too, so this computes the first 16 keys' dS afresh. The tile must have no peaks.
  SPANATTN_DEVICE void mend_sink(Accumulator<T::kHeadSize>& first_dk) const {
    if (WarpTeam::any(item().region.queries.begin != item().sequence.whole_queries.begin)) return;
    const int lane = ptx::lane_afresh();
    const uint4 eight = shared_.weights.chunk(0, lane % (T::kTileQueries / 8));
    if (!cuda::has_sink(cuda::Operand<16>{{{eight.x, eight.y, eight.z, eight.w}}})) return;
    __syncwarp();
    const auto rows_of = [&]<class SomeTile>(const SomeTile& tile, int first_row, int first_step = 0) {
      return TilePart<SomeTile>{tile, first_row, first_step, lane};
    };
    const float scale = params_.scale.sign * params_.scale.base2;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const auto queries = rows_of(stage_.q, 16 * step);
      Accumulator<16> scores[1] = {};
      Accumulator<16> ds[1] = {};
      multiply<T::kElement, T::kHeadSize>(scores, rows_of(shared_.k, 0).left(), queries.right_transposed());
      multiply<T::kElement, T::kValueSize>(ds, rows_of(shared_.v, 0).left(),
                                           rows_of(stage_.dout, 16 * step).right_transposed());
      cuda::Operand<16> rounded;
      rows_of(shared_.weights, 0, T::kDsStep + step).left()(rounded.steps[0], 0, 0);
      const auto offset = stage_.offset.template own<16>(lane, 16 * step);
      const auto delta = stage_.delta.template own<16>(lane, 16 * step);
      unrolled<8>([&](int n) {
        const float exact = ptx::exp2(fmaf(scores[0].values[n], scale, -offset[n])) * (ds[0].values[n] - delta[n]);
        ds[0].values[n] = rounded.template at<T::kElement>(n) == 0 ? 0 : exact;  // as every hidden cell is
      });
      cuda::add_remainders(first_dk, ds[0].values, rounded.steps[0],
                           [&](uint32_t (&matrix)[4], int n) { queries.right()(matrix, n, 0); });
    }
  }

 private:
  static constexpr int kFragments = T::kKeyFragments;
  static constexpr int kSteps = T::kTileQueries / 16;
  using Scores = Accumulator<T::kTileQueries>;

  // From global memory, for want of room.
  SPANATTN_DEVICE void subtract_peaks(Scores (&scores)[kFragments]) const {
    const cuda::RowStatistics* first = params_.rows.statistics + shared_.row_offset + tile_.first_key;
    const int own = 2 * (ptx::lane_afresh() % 4) - tile_.empty_columns;
    unrolled<kFragments>([&](int m) {
      scores[m].for_each(
          [&](float& score, int, int bit) { score -= first[greater(own + cuda::column_of(bit), 0)].peak; });
    });
  }

  SPANATTN_DEVICE void change(int m, Scores& scores) const {
    options(m).change(
        scores, [&](int step, const uint32_t (&derivatives)[4]) { weights(T::kDsStep).store(derivatives, m, step); });
  }

  // Calls `visit(weight, n)` for the thread's eight cells of a 16 x 16 matrix, in the order of an accumulator's values.
  template <Element kElement, class Visit>
  SPANATTN_DEVICE void for_each_weight(int first_step, int m, int step, const Visit& visit) const {
    cuda::Operand<16> matrix;
    weights(first_step).left()(matrix.steps[0], m, step);
    unrolled<8>([&](int n) { visit(matrix.template at<kElement>(n), n); });
  }

  SPANATTN_DEVICE auto weights(int first_step) const { return part_of(shared_.weights, T::first_key(), first_step); }

  SPANATTN_DEVICE cuda::FragmentOptions<T::kTileQueries> options(int m) const {
    return {params_.changes, item(), tile_.place(), T::first_key(m)};
  }

  SPANATTN_DEVICE bool drops() const { return T::kIsGeneral && params_.changes.options.dropout.threshold != 0; }

  SPANATTN_DEVICE static auto own(const cuda::QueryNumbers<T::kTileQueries>& numbers, int step) {
    return numbers.template own<16>(WarpTeam::member(), 16 * step);
  }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.job.item(); }

  const cuda::BackwardParams& params_;
  BackwardShared<T>& shared_;
  const QueryStage<T>& stage_;
  Tile tile_;
};

}  // namespace spanattn::sm80

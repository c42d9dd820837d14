// A warp's part of P, as dropout leaves it, and of dS = P (dP - delta), from the tiles to shared memory.
#pragma once

#include "cuda/common/fragment_options.cuh"
#include "cuda/sm80/backward/shared.cuh"

namespace spanattn::sm80 {

template <class T>
class WarpWeights {
 public:
  using Tile = typename T::Job::Tile;

  SPANATTN_DEVICE WarpWeights(const cuda::BackwardParams& params, BackwardShared<T>& shared, const QueryStage<T>& stage,
                              Tile tile)
      : params_(params), shared_(shared), stage_(stage), tile_(tile) {}

  SPANATTN_DEVICE void write(bool has_peaks) {
    const bool is_masked = tile_.tests != 0 || item().region.queries.size() < T::kBlockKeys;
    unrolled<kFragments>([&](int m) { visible_[m] = plan::CellBits::all(); });
    if (is_masked) find_visible();

    Scores scores[kFragments] = {};
    multiply<T::kElement, T::kHeadSize>(scores, part_of(shared_.k, T::first_key()).left(),
                                        part_of(stage_.q, T::first_query()).right_transposed());
    if constexpr (T::kIsGeneral) unrolled<kFragments>([&](int m) { change(m, scores[m]); });
    if (has_peaks) subtract_peaks(scores);

    const auto offset = own(stage_.offset);
    const float scale = params_.scale.sign * params_.scale.base2;
    for_each_cell([&](int m, int n) { scores[m].values[n] = ptx::exp2(fmaf(scores[m].values[n], scale, -offset[n])); });
    Scores slopes[kFragments] = {};  // dP, then dS
    multiply<T::kElement, T::kValueSize>(slopes, part_of(shared_.v, T::first_key()).left(),
                                         part_of(stage_.dout, T::first_query()).right_transposed());
    if (is_masked) unrolled<kFragments>([&](int m) { scores[m].hide_all_but(visible_[m], 0); });
    unrolled<kFragments>([&](int m) { finish(m, scores[m], slopes[m]); });
  }

 private:
  static constexpr int kFragments = T::kKeyFragments;
  using Scores = Accumulator<T::kHalfQueries>;

  SPANATTN_DEVICE void find_visible() {
#pragma unroll 1
    for (int m = 0; m < kFragments; ++m) {
      const plan::CellBits cells = shared_.job.visible_cells(params_.schedule, tile_, T::first_key(m));
      const plan::CellBits own{{cells.rows[0] >> T::first_query() / 4, cells.rows[1] >> T::first_query() / 4}};
      unrolled<kFragments>([&](int n) { visible_[n] = n == m ? own : visible_[n]; });
    }
  }

  // From global memory, for want of room.
  SPANATTN_DEVICE void subtract_peaks(Scores (&scores)[kFragments]) const {
    const cuda::RowStatistics* first = params_.rows.statistics + shared_.row_offset + tile_.first_key;
    const int own = T::first_query() + 2 * (ptx::lane_afresh() % 4) - tile_.empty_columns;
    for_each_cell([&](int m, int n) { scores[m].values[n] -= first[greater(own + n / 4 * 8 + n % 2, 0)].peak; });
  }

  SPANATTN_DEVICE void change(int m, Scores& scores) {
    softcap_slopes_[m] = {};
    options(m).change(scores, [&](int step, const float (&tanh)[8]) {
      unrolled<8>([&](int n) { softcap_slopes_[m].values[8 * step + n] = fmaf(-tanh[n], tanh[n], 1); });
    });
  }

  SPANATTN_DEVICE void finish(int m, Scores& probabilities, Scores& slopes) const {
    const Dropout& dropout = params_.changes.options.dropout;
    const bool drops = T::kIsGeneral && dropout.threshold != 0;
    plan::CellBits kept;
    if (drops) {
      kept = options(m).template kept</*kByKeys=*/true>();
      slopes.hide_all_but(kept, 0);
    }
    const auto delta = own(stage_.delta);
    unrolled<Scores::kCount>([&](int n) {
      slopes.values[n] =
          probabilities.values[n] * fmaf(slopes.values[n], T::kIsGeneral ? dropout.factor : 1, -delta[n]);
    });
    if (drops) probabilities.hide_all_but(kept, 0);
    part_of(shared_.weights, T::first_key(), T::first_query() / 16).template store<T::kElement>(m, probabilities);
    if constexpr (T::kIsGeneral) {
      options(m).add_to_gradients(slopes, visible_[m]);
      if (params_.changes.options.softcap > 0)
        unrolled<Scores::kCount>([&](int n) { slopes.values[n] *= softcap_slopes_[m].values[n]; });
    }
    part_of(shared_.weights, T::first_key(), (T::kTileQueries + T::first_query()) / 16)
        .template store<T::kElement>(m, slopes);
  }

  // As if the warp's queries were a tile of their own.
  SPANATTN_DEVICE cuda::FragmentOptions<T::kHalfQueries> options(int m) const {
    const int empty_columns = tile_.empty_columns - T::first_query();
    const plan::TileVisit visit{.tests = tile_.tests,
                                .columns = {greater(empty_columns, 0)},
                                .first_key = tile_.first_key + greater(-empty_columns, 0)};
    return {params_.changes, item(), visit, T::first_key(m)};
  }

  SPANATTN_DEVICE static auto own(const cuda::QueryNumbers<T::kTileQueries>& numbers) {
    return numbers.template own<T::kHalfQueries>(WarpTeam::rank(), T::first_query());
  }

  template <class Visit>
  SPANATTN_DEVICE static void for_each_cell(const Visit& visit) {
    unrolled<kFragments * Scores::kCount>([&](int n) { visit(n / Scores::kCount, n % Scores::kCount); });
  }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return shared_.job.item(); }

  const cuda::BackwardParams& params_;
  BackwardShared<T>& shared_;
  const QueryStage<T>& stage_;
  Tile tile_;
  plan::CellBits visible_[kFragments];
  Scores softcap_slopes_[kFragments];
};

}  // namespace spanattn::sm80

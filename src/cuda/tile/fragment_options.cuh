// Softcap, addends, ALiBi and dropout on a warp's 16 rows of a tile.
//
// Both passes round a score alike, step by step: a huge one must meet its row's saved maximum exactly.
#pragma once

#include <type_traits>

#include "core/dropout_cells.hpp"
#include "cuda/kernels/score_changes.hpp"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/fragments.cuh"

namespace spanattn::cuda {

// The softcap's derivative at each cell, as float16 in a warp's shared memory: the backward pass has no registers for
// it.
template <int kColumns>
struct SoftcapDerivatives {
  uint4 steps[kColumns / 16][kWarpSize];

  SPANATTN_DEVICE void keep(int step, const uint32_t (&derivatives)[4]) {
    steps[step][ptx::lane_afresh()] = {derivatives[0], derivatives[1], derivatives[2], derivatives[3]};
  }

  SPANATTN_DEVICE void apply(Accumulator<kColumns>& gradient) const {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint4 own = steps[step][ptx::lane_afresh()];
      const uint32_t pairs[] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int n = 0; n < 8; ++n)
        gradient.values[8 * step + n] *= ptx::unpack<Element::kFloat16>(pairs[n / 2], n % 2 != 0);
    }
  }
};

// `keep(step, matrix)` gets the softcap's derivative at each 16 columns, as float16.
template <int kColumns, class Keep>
SPANATTN_DEVICE void scale_and_cap(const ScoreChanges& changes, Accumulator<kColumns>& scores, const Keep& keep) {
  scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, changes.scale); });
  if (changes.options.softcap <= 0) return;
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    Accumulator<16> derivatives;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      // The hardware's tanh has 11 bits, too few for a score of 50.
      const float tanh = tanhf(scores.values[8 * step + n] * changes.inverse_softcap);
      scores.values[8 * step + n] = __fmul_rn(tanh, changes.options.softcap);
      derivatives.values[n] = fmaf(-tanh, tanh, 1);
    }
    uint32_t matrix[4];
    derivatives.round_step<Element::kFloat16>(0, matrix);
    keep(step, matrix);
  }
}

template <int kColumns>
class FragmentOptions {
 public:
  using Scores = Accumulator<kColumns>;

  // `first_row` and `own_head` are the fragment's, counted from the item's. Copies what it needs of `visit`.
  SPANATTN_DEVICE FragmentOptions(const ScoreChanges& changes, const plan::WorkItem& item, const plan::TileVisit& visit,
                                  int first_row, int own_head = 0)
      : changes_(changes),
        options_(changes.options),
        item_(item),
        first_row_(first_row),
        own_head_(own_head),
        first_key_(visit.first_key),
        empty_columns_(visit.columns.begin),
        tests_(visit.tests) {}

  // From raw products to scores. Hidden cells get any value.
  template <class Keep>
  SPANATTN_DEVICE void change(Scores& scores, const Keep& keep) const {
    if (!changes_.is_needed) return;
    scale_and_cap(changes_, scores, keep);
    const bool is_partial = WarpTeam::any((tests_ & plan::TileVisit::kTestPattern) != 0);
#pragma unroll 1
    for (int n = 0; n < options_.addend_count; ++n) {
      if (is_partial || !options_.addends[n].is_mask) add(options_.addends[n].values, scores);
    }
    if (options_.alibi_slopes.rows > 0) add_alibi(scores);
  }

  SPANATTN_DEVICE void add_to_gradients(Scores& ds, plan::CellBits visible) const {
#pragma unroll 1
    for (int n = 0; n < options_.addend_count; ++n) {
      const CellTensor& gradient = options_.addends[n].gradient;
      if (gradient.data == nullptr) continue;
      for_each_cell(gradient, static_cast<float*>(gradient.data), ds, [&](float cell, float* sum, int row, int bit) {
        ptx::add_if((visible.rows[row] >> bit & 1) != 0, sum, cell);
      });
    }
  }

  SPANATTN_DEVICE bool drops() const { return options_.dropout.threshold != 0; }

  template <bool kByKeys>
  SPANATTN_DEVICE plan::CellBits kept() const {
    const plan::Sequence& sequence = item_.sequence;
    const DropoutFragment<kColumns, kByKeys> fragment{
        .seed = static_cast<uint64_t>(*options_.dropout.seed),
        .threshold = options_.dropout.threshold,
        .sequence = sequence.index,
        .head = head() + options_.dropout.first_head,
        .first_row = WarpTeam::uniform(item_.region.queries.begin - sequence.whole_queries.begin + first_row_),
        .first_column = WarpTeam::uniform(first_key_ - sequence.whole_keys.begin),
        .empty_columns = WarpTeam::uniform(empty_columns_)};
    return fragment.kept(lane_, [&](const auto& draw) { return SharedBits{draw(lane_)}; });
  }

 private:
  struct SharedBits {
    plan::CellBits own;

    SPANATTN_DEVICE uint32_t of(int word, int lane) const { return WarpTeam::broadcast(own.rows[word], lane); }
  };

  SPANATTN_DEVICE void add(const CellTensor& addend, Scores& scores) const {
    with_floats(addend.data, addend.dtype, [&](const auto* values) {
      for_each_cell(addend, values, scores, [](float& score, const auto* value, int, int) {
        score = __fadd_rn(score, static_cast<float>(*value));
      });
    });
  }

  SPANATTN_DEVICE void add_alibi(Scores& scores) const {
    const plan::Sequence& sequence = item_.sequence;
    const float slope = options_.alibi_slopes.at(sequence.index, head());
    const int64_t offset =
        int64_t{first_key_ - sequence.whole_keys.end} + own_column() - (row_at(0) - sequence.whole_queries.end);
    const RowValues first{static_cast<float>(offset), static_cast<float>(offset - (row_at(1) - row_at(0)))};
    scores.for_each([&](float& score, int row, int bit) {
      score = fmaf(-slope, fabsf(first[row] + static_cast<float>(column_of(bit))), score);
    });
  }

  // Calls `visit(value, its cell in the tensor, row, bit)`. Empty rows and columns get the nearest cell that exists.
  template <class Cell, class Visit>
  SPANATTN_DEVICE void for_each_cell(const CellTensor& tensor, Cell* data, Scores& values, const Visit& visit) const {
    using Byte = std::conditional_t<std::is_const_v<Cell>, const char, char>;
    Byte* rows[2];
    for (int row = 0; row < 2; ++row)
      rows[row] = reinterpret_cast<Byte*>(data + tensor.offset(item_.sequence.batch, head(), row_at(row), first_key_));
    // Opaque, or the compiler would count in cells and pay for a 64-bit shift at each.
    const uint64_t stride = ptx::opaque(tensor.key_stride * sizeof(Cell));
    const int own = own_column();
    values.for_each([&](float& value, int row, int bit) {
      const auto column = static_cast<uint32_t>(greater(own + column_of(bit), 0));
      visit(value, reinterpret_cast<Cell*>(rows[row] + column * stride), row, bit);
    });
  }

  SPANATTN_DEVICE int head() const { return item_.head + own_head_; }
  // This thread's first, counted from first_key_.
  SPANATTN_DEVICE int own_column() const { return 2 * (lane_ % 4) - empty_columns_; }
  SPANATTN_DEVICE int row_at(int own_row) const {
    const plan::Interval rows = item_.region.queries;
    return rows.begin + greater(0, lesser(first_row_ + lane_ / 4 + 8 * own_row, rows.size() - 1));
  }

  const ScoreChanges& changes_;
  const ScoreOptions& options_;
  const plan::WorkItem& item_;
  int lane_ = ptx::lane_afresh();
  int first_row_;
  int own_head_;
  int first_key_;
  int empty_columns_;
  uint32_t tests_;
};

}  // namespace spanattn::cuda

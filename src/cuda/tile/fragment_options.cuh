// Softcap, addends, ALiBi and dropout on a warp's 16 rows of a tile.
//
// Both passes round a score alike, step by step: a huge one must meet its row's saved maximum exactly.
#pragma once

#include <type_traits>

#include "core/dropout_cells.hpp"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/softcap.cuh"

namespace spanattn::cuda {

struct Alibi {
  float slope;
  RowValues first_distance;  // of this thread's first column

  template <int kColumns>
  SPANATTN_DEVICE void add_to(Accumulator<kColumns>& scores) const {
    scores.for_each([&](float& score, int row, int bit) {
      score = fmaf(-slope, fabsf(first_distance[row] + static_cast<float>(column_of(bit))), score);
    });
  }
};

struct SharedBits {
  plan::CellBits own;

  SPANATTN_DEVICE uint32_t of(int word, int lane) const { return WarpTeam::broadcast(own.rows[word], lane); }
};

template <int kColumns, bool kByKeys>
SPANATTN_DEVICE plan::CellBits kept_cells(const DropoutFragment<kColumns, kByKeys>& fragment, int lane) {
  return fragment.kept(lane, [&](const auto& draw) { return SharedBits{draw(lane)}; });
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
    add_addends(0, scores);
    if (options_.alibi_slopes.rows > 0) find_alibi().add_to(scores);
  }

  SPANATTN_DEVICE void add_to_gradients(Scores& ds, plan::CellBits visible) const {
    if (!changes_.has_gradients) return;  // ptxas hoists much of the loop's work above its tests
#pragma unroll 1
    for (int n = 0; n < options_.addend_count; ++n) {
      const CellTensor& gradient = options_.addends[n].gradient;
      if (gradient.data == nullptr) continue;
      for_each_cell<float>(gradient, ds, [&](float cell, float* sum, int row, int bit) {
        ptx::add_if((visible.rows[row] >> bit & 1) != 0, sum, cell);
      });
    }
  }

  SPANATTN_DEVICE bool drops() const { return options_.dropout.threshold != 0; }

  template <bool kByKeys>
  SPANATTN_DEVICE plan::CellBits kept() const {
    return kept_cells(dropout_fragment<kByKeys>(), lane_);
  }

  template <bool kByKeys>
  SPANATTN_DEVICE DropoutFragment<kColumns, kByKeys> dropout_fragment() const {
    const plan::Sequence& sequence = item_.sequence;
    return {.seed = static_cast<uint64_t>(*options_.dropout.seed),
            .threshold = options_.dropout.threshold,
            .sequence = sequence.index,
            .head = head() + options_.dropout.first_head,
            .first_row = WarpTeam::uniform(item_.region.queries.begin - sequence.whole_queries.begin + first_row_),
            .first_column = WarpTeam::uniform(first_key_ - sequence.whole_keys.begin),
            .empty_columns = WarpTeam::uniform(empty_columns_)};
  }

 protected:
  SPANATTN_DEVICE bool is_added(int addend) const {
    return WarpTeam::any((tests_ & plan::TileVisit::kTestPattern) != 0) || !options_.addends[addend].is_mask;
  }

  SPANATTN_DEVICE void add_addends(int first, Scores& scores) const {
#pragma unroll 1
    for (int n = first; n < options_.addend_count; ++n) {
      if (is_added(n)) add(options_.addends[n].values, scores);
    }
  }

  SPANATTN_DEVICE void add(const CellTensor& addend, Scores& scores) const {
    with_floats(addend.data, addend.dtype, [&]<class Cell>(const Cell*) {
      for_each_cell<const Cell>(addend, scores, [](float& score, const Cell* value, int, int) {
        score = __fadd_rn(score, static_cast<float>(*value));
      });
    });
  }

  SPANATTN_DEVICE Alibi find_alibi() const {
    const plan::Sequence& sequence = item_.sequence;
    const int64_t offset =
        int64_t{first_key_ - sequence.whole_keys.end} + own_column() - (row_at(0) - sequence.whole_queries.end);
    return {options_.alibi_slopes.at(sequence.index, head()),
            {static_cast<float>(offset), static_cast<float>(offset - (row_at(1) - row_at(0)))}};
  }

  // From the tile's first key on.
  template <class Cell>
  SPANATTN_DEVICE Cell* row_in(const CellTensor& tensor, int own_row) const {
    return static_cast<Cell*>(tensor.data) + tensor.offset(item_.sequence.batch, head(), row_at(own_row), first_key_);
  }

  // Calls `visit(value, its cell in the tensor, row, bit)`. Empty rows and columns get the nearest cell that exists.
  template <class Cell, class Visit>
  SPANATTN_DEVICE void for_each_cell(const CellTensor& tensor, Scores& values, const Visit& visit) const {
    using Byte = std::conditional_t<std::is_const_v<Cell>, const char, char>;
    Byte* rows[2];
    for (int row = 0; row < 2; ++row) rows[row] = reinterpret_cast<Byte*>(row_in<Cell>(tensor, row));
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

// The dropout of a warp's keys throughout a backward job. Read at each tile, the job and the seed would be waited for
// one after the other, behind the products' operands.
template <int kQueries>
class KeyDropout {
 public:
  KeyDropout() = default;
  SPANATTN_DEVICE KeyDropout(const ScoreChanges& changes, const plan::WorkItem& item, int first_row)
      : origin_(FragmentOptions<kQueries>(changes, item, {}, first_row).template dropout_fragment</*kByKeys=*/true>()) {
    const auto half = [&](int shift) {
      return uint64_t{WarpTeam::uniform(static_cast<uint32_t>(origin_.seed >> shift))} << shift;
    };
    origin_.seed = half(32) | half(0);
    origin_.sequence = WarpTeam::uniform(origin_.sequence);
    origin_.head = WarpTeam::uniform(origin_.head);
  }

  SPANATTN_DEVICE plan::CellBits kept(const plan::TileVisit& visit, int lane) const {
    auto fragment = origin_;
    fragment.first_column += WarpTeam::uniform(visit.first_key);
    fragment.empty_columns = WarpTeam::uniform(visit.columns.begin);
    return kept_cells(fragment, lane);
  }

 private:
  DropoutFragment<kQueries, /*kByKeys=*/true> origin_;  // of a tile that starts at query 0
};

}  // namespace spanattn::cuda

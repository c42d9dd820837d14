// The backward pass's cells for one query's listed keys, with its heads in the lanes. The scores come from the forward
// pass's own products, so they have the same bits.
#pragma once

#include "cpu/simd/few_rows.hpp"
#include "cpu/simd/scores.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

class Listed final : public ListedKernel {
 public:
  Listed(const Problem& problem, const QuerySums& sums) : problem_(problem), sums_(sums) {}

  void begin(const Rows& rows) override {
    rows_.assign(rows);
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      queries_[panel].pack(v, lanes.lines_of(problem_.q));
      douts_[panel].pack(v, lanes.lines_of(problem_.dout));
    });
  }

  void differentiate(const int* keys, int count, ListedCell* cells) override {
    const Problem& problem = problem_;
    const Rows& rows = rows_.rows();
    const int key_head = rows.heads.begin / (problem.q.heads / problem.k.heads);
    const auto line_of = [&](const TokenTensor& tensor) {
      return [&](int n) { return Line::of(tensor, rows.sequence.batch, keys[n], key_head); };
    };
    const bool is_in_place = LinesInPlace::suits(problem, rows);
    if (is_in_place) {
      keys_in_place_.find(count, line_of(problem.k));
      values_in_place_.find(count, line_of(problem.v));
    } else {
      keys_.pack_along({problem.k, count, line_of(problem.k)});
      values_.pack_along({problem.v, count, line_of(problem.v)});
    }
    const Tile tile{.columns = {0, count}};
    const float scale = problem.scale.with_sign();
    for (int panel = 0; panel < rows_.panels(); ++panel) {
      const int vectors = rows_.vectors_in(panel);
      if (is_in_place) {
        keys_in_place_.multiply_cells(tile.columns, queries_[panel], rows.count(), scale, scores_);
        values_in_place_.multiply_cells(tile.columns, douts_[panel], rows.count(), 1, dweights_);
      } else {
        multiply_cells(keys_, tile.columns, queries_[panel], vectors, problem.q.size, scale, scores_, lookahead_);
        multiply_cells(values_, tile.columns, douts_[panel], vectors, problem.v.size, 1, dweights_, lookahead_);
      }
      for (int v = 0; v < vectors; ++v) {
        const Lanes& lanes = rows_.at(panel, v);
        Cells(problem, rows_, panel, v, lanes.heads, tile, tile.columns).make_scores(scores_, derivatives_);
        differentiate_softmax(lanes, v, count, cells + (lanes.heads[0] - rows.heads.begin));
      }
    }
  }

 private:
  void differentiate_softmax(const Lanes& lanes, int v, int count, ListedCell* cells) const {
    Floats peak{};
    Floats log2_total{};
    Floats delta{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const QueryStatistics query =
          sums_.statistics[QuerySums::index_of(problem_, lanes.batch, lanes.heads[lane], lanes.tokens[lane])];
      peak[lane] = query.peak;
      log2_total[lane] = query.log2_total;
      delta[lane] = query.delta;
    }
    for (int n = 0; n < count; ++n, cells += rows_.rows().count()) {
      Floats weights[] = {at_most((scores_.at[n][v] - peak) * kLog2E - log2_total, Floats{})};
      exp2_each(weights);
      Floats dscores = weights[0] * (dweights_.at[n][v] - delta);
      if (problem_.options.softcap > 0) dscores *= derivatives_.at[n][v];
      for (int lane = 0; lane < lanes.count; ++lane) cells[lane] = {weights[0][lane], dscores[lane]};
    }
  }

  const Problem& problem_;
  [[maybe_unused]] ProductUnit unit_;
  QuerySums sums_;
  Lookahead lookahead_{problem_.k, problem_.v};  // never aimed

  RowLanes rows_;
  HeadPanel queries_[kPanels];
  HeadPanel douts_[kPanels];

  Matrix<kTileColumns> keys_;
  Matrix<kTileColumns> values_;
  LinesInPlace keys_in_place_{problem_.k};
  LinesInPlace values_in_place_{problem_.v};
  CellPanel scores_;
  CellPanel dweights_;
  CellPanel derivatives_;
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

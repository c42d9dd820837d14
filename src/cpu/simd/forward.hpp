// The forward pass of a bundle of jobs: online softmax, a panel of queries at a time.
#pragma once

#include <cmath>

#include "cpu/simd/few_rows.hpp"
#include "cpu/simd/scores.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// What the jobs of a bundle share.
struct ForwardTile {
  Lookahead lookahead;
  Matrix<kTileColumns> keys;
  TileLines<false> values;
  bool is_in_place = false;  // if so, the next two stand for the last two
  LinesInPlace keys_in_place;
  LinesInPlace values_in_place;
  CellPanel cells;
  CellPanel factors;

  explicit ForwardTile(const Problem& problem)
      : lookahead(problem.k, problem.v), keys_in_place(problem.k), values_in_place(problem.v) {}
};

class Queries final : public ForwardRows {
 public:
  Queries(const Problem& problem, ForwardTile& tile) : problem_(problem), tile_(tile) {}

  void begin(const Rows& rows) override {
    rows_.assign(rows);
    has_queries_ = false;
    for (int panel = 0; panel < rows_.panels(); ++panel) sums_[panel].clear(problem_.v.size);
    rows_.for_each(
        [&](int panel, int v, const Lanes&) { softmax_[panel][v] = {broadcast(-kInfinity), Floats{}, Floats{}}; });
  }

  void pack_keys(const Tile& tile, int members) {
    const Problem& problem = problem_;
    const int key_head = rows_.rows().heads.begin / (problem.q.heads / problem.k.heads);
    const int count = tile.columns.size();
    const auto line_of = [&](const TokenTensor& tensor) {
      return [&](int n) {
        if (tile.places != nullptr) return Line::of(tensor, tile.places[n].page, tile.places[n].token, key_head);
        return Line::of(tensor, rows_.rows().sequence.batch, tile.columns.begin + n, key_head);
      };
    };
    tile_.is_in_place = members == 1 && LinesInPlace::suits(problem, rows_.rows());
    if (tile_.is_in_place) {
      tile_.keys_in_place.find(count, line_of(problem.k));
      return tile_.values_in_place.find(count, line_of(problem.v));
    }
    tile_.keys.pack_along({problem.k, count, line_of(problem.k)});
    tile_.values.pack({problem.v, count, line_of(problem.v)});
    tile_.lookahead.aim(rows_.rows().sequence.batch, key_head, tile,
                        members * rows_.count_blocks(tile, 1, problem.v.size));
  }

  void attend(const Tile& tile) override {
    const Problem& problem = problem_;
    if (!has_queries_) pack_queries();
    for (int panel = 0; panel < rows_.panels(); ++panel) {
      const plan::Interval reach = rows_.reach(tile, panel);
      if (reach.empty()) continue;
      multiply_keys(panel, reach);
      Floats decay[2] = {};
      for (int v = 0; v < rows_.vectors_in(panel); ++v) {
        const Cells cells(problem, rows_, panel, v, rows_.at(panel, v).heads, tile, reach);
        cells.make_scores(tile_.cells, tile_.factors);
        if (problem.options.dropout.threshold > 0) cells.draw_dropout(tile_.factors);
        const bool is_plain = problem.options.dropout.threshold == 0 && !counts_rounding();
        decay[v] = is_plain ? exponentiate<true>(panel, v, reach.size()) : exponentiate<false>(panel, v, reach.size());
      }
      add_values(panel, reach, decay);
    }
  }

  void save(float* partial) const override {
    const int size = problem_.v.size;
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      for (int lane = 0; lane < lanes.count; ++lane, partial += partial_size(problem_)) {
        for (int n = 0; n < size; ++n) partial[n] = sums_[panel].at[n][v][lane];
        partial[size] = softmax_[panel][v].peak[lane];
        partial[size + 1] = softmax_[panel][v].total[lane];
        partial[size + 2] = softmax_[panel][v].excess[lane];
      }
    });
  }

  void merge(const float* partial) override {
    const int size = problem_.v.size;
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      const auto column = [&](int n) {
        Floats numbers{};
        for (int lane = 0; lane < lanes.count; ++lane) numbers[lane] = partial[lane * partial_size(problem_) + n];
        return numbers;
      };
      Softmax& softmax = softmax_[panel][v];
      const Floats decay = softmax.raise_peak(column(size));
      const Floats weight = exp(column(size) - softmax.reference());
      softmax.total += weight * column(size + 1);
      softmax.excess += weight * column(size + 2);
      for (int n = 0; n < size; ++n) sums_[panel].at[n][v] = sums_[panel].at[n][v] * decay + weight * column(n);
      partial += lanes.count * partial_size(problem_);
    });
  }

  void finish() override {
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      Softmax& softmax = softmax_[panel][v];
      const Floats maxima = at_least(lanes.read(problem_.max_scores), softmax.peak);
      for (int lane = 0; lane < lanes.count; ++lane) lanes.write(problem_.max_scores, lane, maxima[lane]);
      if (problem_.merges()) return merge_into_results(lanes, v, softmax, sums_[panel]);
      const Ints is_keyless = softmax.total == 0;
      const Floats decay = add_sinks(lanes, softmax);
      const Floats factors = is_keyless ? Floats{} : decay / softmax.total;
      sums_[panel].unpack(v, factors, false, lanes.lines_of(problem_.out));
      if (problem_.out_residual.data != nullptr) {
        sums_[panel].unpack(
            v, factors, lanes.lines_of(problem_.out_residual),
            [&](const Line& line, int first, Floats exact) { line.write_residuals(first, exact, problem_.out.dtype); });
      }
      if (problem_.lse.data == nullptr) return;
      for (int lane = 0; lane < lanes.count; ++lane) {
        const float peak = is_keyless[lane] != 0 ? -kInfinity : softmax.reference()[lane];
        const float log2_total = is_keyless[lane] != 0 ? 0 : log2f(softmax.total[lane]);
        const float excess = is_keyless[lane] != 0 ? 0 : softmax.excess[lane] / softmax.total[lane];
        write_row(lanes, lane, Lse::of_sum(peak, log2_total / kLog2E), excess);
        lanes.write(problem_.lse_parts, lane, peak);
        lanes.write(problem_.lse_parts, lane, log2_total, 1);
      }
    });
  }

 private:
  struct Softmax {
    Floats peak;    // the highest score so far
    Floats total;   // of exp(score - peak)
    Floats excess;  // what rounding them has added

    [[nodiscard]] Floats reference() const { return peak == -kInfinity ? Floats{} : peak; }

    // Returns what the sums so far must be multiplied by.
    Floats raise_peak(Floats score) {
      const Floats before = peak;
      peak = at_least(peak, score);
      const Floats decay = exp(before - reference());
      total *= decay;
      excess *= decay;
      return decay;
    }
  };

  // Not before they are needed: padding has no keys.
  void pack_queries() {
    rows_.for_each([&](int panel, int v, const Lanes& lanes) { queries_[panel].pack(v, lanes.lines_of(problem_.q)); });
    has_queries_ = true;
  }

  void multiply_keys(int panel, plan::Interval reach) {
    const float scale = problem_.scale.with_sign();
    if (tile_.is_in_place)
      return tile_.keys_in_place.multiply_cells(reach, queries_[0], rows_.rows().count(), scale, tile_.cells);
    multiply_cells(tile_.keys, reach, queries_[panel], rows_.vectors_in(panel), problem_.q.size, scale, tile_.cells,
                   tile_.lookahead);
  }

  void add_values(int panel, plan::Interval reach, const Floats (&decay)[2]) {
    if (tile_.is_in_place)
      return tile_.values_in_place.add_weighted(reach, tile_.cells, rows_.rows().count(), decay[0], sums_[0]);
    add_weighted(tile_.values, reach, tile_.cells, rows_.vectors_in(panel), problem_.v.size, decay, sums_[panel],
                 tile_.lookahead);
  }

  // Only the bfloat16 products round their operands.
  [[nodiscard]] bool counts_rounding() const { return kPerWord > 1 && problem_.weight_excess.data != nullptr; }

  void write_row(const Lanes& lanes, int lane, Lse lse, float excess) const {
    lanes.write(problem_.lse, lane, lse.rounded);
    lanes.write(problem_.lse_residual, lane, lse.residual);
    lanes.write(problem_.weight_excess, lane, excess);
  }

  static Floats highest(const CellPanel& cells, int v, int count) {
    constexpr int kChains = 8;  // as many comparisons as a processor has in flight
    Floats peaks[kChains];
    for (Floats& peak : peaks) peak = broadcast(-kInfinity);
    int n = 0;
    for (; n + kChains <= count; n += kChains) {
      for (int chain = 0; chain < kChains; ++chain) peaks[chain] = at_least(peaks[chain], cells.at[n + chain][v]);
    }
    for (; n < count; ++n) peaks[0] = at_least(peaks[0], cells.at[n][v]);
    for (int half = kChains / 2; half > 0; half /= 2) {
      for (int chain = 0; chain < half; ++chain) peaks[chain] = at_least(peaks[chain], peaks[half + chain]);
    }
    return peaks[0];
  }

  // Turns scores into the right operand that weights the values. Returns the decay of the sums so far.
  template <bool kIsPlain>
  Floats exponentiate(int panel, int v, int count) {
    Softmax& softmax = softmax_[panel][v];
    CellPanel& cells = tile_.cells;
    const CellPanel& factors = tile_.factors;
    const Floats decay = softmax.raise_peak(highest(cells, v, count));
    const Floats reference = softmax.reference();
    const bool drops = !kIsPlain && problem_.options.dropout.threshold > 0;
    const bool counts = !kIsPlain && counts_rounding();
    Floats total{};
    Floats excess{};
    const auto exponent_of = [&](int n) { return (cells.at[n][v] - reference) * kLog2E; };
    exp2_pairs(0, count, exponent_of, [&](int n, Floats even, Floats odd) __attribute__((always_inline)) {
      total += even + odd;
      const Floats first = drops ? even * factors.at[n][v] : even;
      const Floats second = drops ? odd * factors.at[n + 1][v] : odd;
      if constexpr (kPerWord == 1) return cells.set_pair(n, v, first, second);
      // Products this fast would wait for the sums that they add to.
      for (int line = n; line < n + 2; ++line) __builtin_prefetch(&sums_[panel].at[line][v]);
      const Words pairs = to_weight_pairs(first, second);
      cells.at[n / 2][v] = bits_as<Floats>(pairs);
      if (counts) {
        const Floats added = (bits_as<Floats>(pairs << 16) - first) + (bits_as<Floats>(pairs & 0xFFFF0000U) - second);
        excess += drops ? added / problem_.options.dropout.factor : added;
      }
    });
    softmax.total += total;
    softmax.excess += excess;
    return decay;
  }

  // The result that out and lse hold joins the softmax as one more key.
  void merge_into_results(const Lanes& lanes, int v, Softmax& softmax, const HeadPanel& sums) const {
    const Ints is_keyless = softmax.total == 0;
    const auto outs = [&](int lane) { return is_keyless[lane] != 0 ? Line{} : lanes.line_of(problem_.out, lane); };
    const Floats earlier = lanes.read(problem_.lse);
    const Ints holds_none = earlier == -kInfinity;
    const Floats decay = softmax.raise_peak(earlier);
    const Floats weight =
        holds_none ? Floats{} : exp(earlier - softmax.reference() + lanes.read(problem_.lse_residual));
    softmax.total += weight;
    softmax.excess += holds_none ? Floats{} : weight * lanes.read(problem_.weight_excess);
    for (int lane = 0; lane < lanes.count; ++lane) {
      if (is_keyless[lane] != 0) continue;
      const Line out = outs(lane);
      const float share = weight[lane] / softmax.total[lane];
      for (int first = 0; first < out.size; first += kLanes) {
        out.write(first, holds_none[lane] != 0 ? Floats{} : out.read(first) * share, false);
      }
      write_row(lanes, lane, Lse::of_sum(softmax.reference()[lane], logf(softmax.total[lane])),
                softmax.excess[lane] / softmax.total[lane]);
    }
    sums.unpack(v, decay / softmax.total, true, {problem_.out, lanes.count, outs});
  }

  Floats add_sinks(const Lanes& lanes, Softmax& softmax) const {
    const HeadTable& sinks = problem_.options.sinks;
    Floats decay = broadcast(1);
    for (int row = 0; row < sinks.rows; ++row) {
      Floats sink{};
      for (int lane = 0; lane < kLanes; ++lane) sink[lane] = sinks.at(row, lanes.heads[lane]);
      decay *= softmax.raise_peak(sink);
      softmax.total += exp(sink - softmax.reference());
    }
    return decay;
  }

  const Problem& problem_;
  ForwardTile& tile_;
  RowLanes rows_;
  bool has_queries_ = false;
  Softmax softmax_[kPanels][2];
  HeadPanel queries_[kPanels];
  HeadPanel sums_[kPanels];
};

class Forward final : public ForwardKernel {
 public:
  explicit Forward(const Problem& problem) : problem_(problem) {}

  ForwardRows& member(int index) override { return members_[index]; }
  void pack(int index, const Tile& tile, int members) override { members_[index].pack_keys(tile, members); }

 private:
  const Problem& problem_;
  [[maybe_unused]] ProductUnit unit_;
  ForwardTile tile_{problem_};
  Queries members_[kMaxBundle]{{problem_, tile_}, {problem_, tile_}, {problem_, tile_}, {problem_, tile_}};
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

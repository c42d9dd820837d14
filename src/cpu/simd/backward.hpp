// The backward pass of one job: it keeps its keys' dk and dv while tiles of queries stream past.
#pragma once

#include "cpu/simd/frames.hpp"
#include "cpu/simd/scores.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

class Backward final : public BackwardKernel {
 public:
  Backward(const Problem& problem, const QuerySums& sums) : problem_(problem), sums_(sums) {}

  void begin_queries(int batch, int head, plan::Interval queries, float* dq) override {
    const int64_t first = QuerySums::index_of(problem_, batch, head, queries.begin);
    if (sums_.dq_pitch > 0) std::memset(dq, 0, sizeof(float) * queries.size() * sums_.dq_pitch);
    RowLanes rows;
    rows.assign({.sequence = {.batch = batch}, .tokens = queries, .heads = {head, head + 1}});
    rows.for_each([&](int, int, const Lanes& lanes) {
      for (int lane = 0; lane < lanes.count && problem_.out_residual.data != nullptr; ++lane) {
        lanes.line_of(problem_.out_residual, lane).prefetch();
      }
      const Floats products = dot_outputs(lanes) + dot_residuals(lanes);
      const Floats deltas = products / (1 + lanes.read(problem_.weight_excess)) - lanes.read(problem_.dlse);
      const bool has_parts = problem_.lse_parts.data != nullptr;
      const Floats peaks = lanes.read(has_parts ? problem_.lse_parts : problem_.lse);
      const Floats log2_totals =
          has_parts ? lanes.read(problem_.lse_parts, 1) : lanes.read(problem_.lse_residual) * kLog2E;
      for (int lane = 0; lane < lanes.count; ++lane) {
        sums_.statistics[first + (lanes.tokens[lane] - queries.begin)] =
            peaks[lane] == -kInfinity ? kKeyless : QueryStatistics{peaks[lane], log2_totals[lane], deltas[lane]};
      }
    });
  }

  void finish_queries(int batch, int head, plan::Interval queries, const float* sums) override {
    const float scale = problem_.scale.with_sign();
    for (int query = queries.begin; query < queries.end; ++query, sums += sums_.dq_pitch) {
      const Line dq = Line::of(problem_.dq, batch, query, head);
      const int64_t index = QuerySums::index_of(problem_, batch, head, query);
      const bool is_keyless = sums_.statistics[index].peak == kInfinity;
      for (int first = 0; first < dq.size; first += kLanes) {
        dq.write(first, is_keyless ? Floats{} : load(sums + first) * scale, problem_.accumulates);
      }
    }
  }

  void begin(const Rows& rows) override {
    rows_.assign(rows);
    has_keys_ = false;
    for (int panel = 0; panel < rows_.panels(); ++panel) {
      dk_[panel].clear(problem_.k.size);
      dv_[panel].clear(problem_.v.size);
    }
  }

  void differentiate(const Tile& tile, int head) override {
    const Problem& problem = problem_;
    begin_tile(tile, head);
    plan::Interval reaches[kPanels];
    for (int panel = 0; panel < rows_.panels(); ++panel) {
      const plan::Interval reach = reaches[panel] = rows_.reach(tile, panel);
      if (reach.empty()) continue;
      const int vectors = rows_.vectors_in(panel);
      for_each_vector(tile, head, panel, reach, [&](const Cells& cells, int v) {
        if (is_plain_) {
          differentiate_softmax<true>(cells, panel, v, reach);
        } else {
          differentiate_softmax<false>(cells, panel, v, reach);
        }
      });
      const Floats no_decay[2] = {broadcast(1), broadcast(1)};
      add_weighted(douts_, reach, weights_, vectors, problem.v.size, no_decay, dv_[panel], lookahead_);
      add_weighted(queries_, reach, dscores_, vectors, problem.q.size, no_decay, dk_[panel], lookahead_);
      if (keeps_remainders(panel, 0)) {
        add_weighted(douts_, reach, weight_remainders_, 1, problem.v.size, no_decay, dv_[panel], lookahead_);
        add_weighted(queries_, reach, dscore_remainders_, 1, problem.q.size, no_decay, dk_[panel], lookahead_);
      }
    }
    frames_.cover(reaches);
    for (const Frame& frame : frames_) clear_unreached(frame, reaches);
  }

  void add_to_dq(float* dq) override {
    for (const Frame& frame : frames_) add_to_dq(frame, dq + frame.queries.begin * sums_.dq_pitch);
  }

  void finish() override {
    const Problem& problem = problem_;
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      const Floats scale = broadcast(problem.scale.with_sign());
      dk_[panel].unpack(v, scale, problem.accumulates, lanes.lines_of(problem.dk));
      dv_[panel].unpack(v, broadcast(1), problem.accumulates, lanes.lines_of(problem.dv));
    });
  }

 private:
  static constexpr QueryStatistics kKeyless{kInfinity, 0, 0};
  static constexpr int kDscorePitch = pitch_of(words_for(kTileRows));

  void begin_tile(const Tile& tile, int head) {
    if (!has_keys_) pack_keys();
    pack_queries(tile, head);
    lookahead_.aim(rows_.rows().sequence.batch, head, tile,
                   rows_.count_blocks(tile, 2, problem_.q.size + problem_.v.size));
  }

  void clear_unreached(const Frame& frame, const plan::Interval (&reaches)[kPanels]) {
    for (int panel = frame.panels.begin; panel < frame.panels.end; ++panel) {
      if (reaches[panel].contains(frame.queries)) continue;
      for (int query = frame.queries.begin; query < frame.queries.end; ++query) {
        if (reaches[panel].contains({query, query + 1})) continue;
        for (int v = 0; v < 2; ++v) set_dscore_line(query, panel, v, Floats{});
      }
    }
  }

  void add_to_dq(const Frame& frame, float* frame_dq) {
    const int first_word = frame.panels.begin * kPanel / kPerWord;
    const int depth = words_for(lesser(frame.panels.end * kPanel, rows_.rows().count())) - first_word;
    for (int first = 0; first < problem_.q.size; first += kPanel) {
      multiply<Steps{.left_line = kDscorePitch, .left_depth = 1, .right_depth = kPitch}>(
          {dscore_lines_[frame.queries.begin] + first_word, key_lines_.at(first_word, first), frame.queries.size(),
           depth, problem_.q.size - first > kLanes ? 2 : 1, &lookahead_},
          [dq = frame_dq + first, pitch = sums_.dq_pitch](int line, int v, Floats sums) {
            float* sum = dq + (line * pitch + v * kLanes);
            __builtin_prefetch(sum + kBlockLines * pitch);  // for the next block, or it would wait for memory
            store(sum, load(sum) + sums);
          });
    }
  }

  // Leaves a panel's scores in weights_ and dout . v in dscores_, and calls `visit(cells, v)` for each vector of keys.
  template <class Visit>
  SPANATTN_INLINE void for_each_vector(const Tile& tile, int head, int panel, plan::Interval reach,
                                       const Visit& visit) {
    const Problem& problem = problem_;
    const int vectors = rows_.vectors_in(panel);
    multiply_cells(queries_.along(), reach, keys_[panel], vectors, problem.q.size, problem.scale.with_sign(), weights_,
                   lookahead_);
    multiply_cells(douts_.along(), reach, values_[panel], vectors, problem.v.size, 1, dscores_, lookahead_);
    for (int v = 0; v < vectors; ++v) {
      const Cells cells(problem, rows_, panel, v, Ints{} + head, tile, reach);
      cells.make_scores(weights_, derivatives_);
      if (problem.options.dropout.threshold > 0) cells.draw_dropout(factors_);
      visit(cells, v);
    }
  }

  // The bound matters where lse, in one part, has been rounded below a huge score.
  [[nodiscard]] SPANATTN_INLINE Floats log2_weight_of(int n, int v, QueryStatistics query) const {
    return at_most((weights_.at[n][v] - query.peak) * kLog2E - query.log2_total, Floats{});
  }
  [[nodiscard]] SPANATTN_INLINE Floats dweight_of(int n, int v, bool drops) const {
    return drops ? dscores_.at[n][v] * factors_.at[n][v] : dscores_.at[n][v];
  }

  // Summed in the order of a product, so that it cancels dout . v exactly where one key has all the weight.
  Floats dot_outputs(const Lanes& lanes) {
    HeadPanel& both = outputs_;
    both.pack(0, lanes.lines_of(problem_.out));
    Floats sums{};
#ifdef SPANATTN_AMX
    // Only AMX rounds as AMX does, so this is the diagonal of a product.
    Matrix<kLanes> douts;
    douts.pack_along(lanes.lines_of(problem_.dout));
    multiply_cells(douts, {0, lanes.count}, both, 1, problem_.v.size, 1, dscores_, lookahead_);
    for (int lane = 0; lane < lanes.count; ++lane) sums[lane] = dscores_.at[lane][0][lane];
#else
    both.pack(1, lanes.lines_of(problem_.dout));
    const int depth = words_for(problem_.v.size);
    for (int n = 0; n < depth;) {
      Floats part{};
      for (const int end = lesser(n + stretch_of(depth), depth); n < end; ++n) {
        part = multiply_add(both.at[n][0], both.at[n][1], part);
      }
      sums += part;
    }
#endif
    return sums;
  }

  // What the rounding of out took from dot_outputs().
  [[nodiscard]] Floats dot_residuals(const Lanes& lanes) const {
    float dots[kLanes] = {};
    for (int lane = 0; lane < lanes.count && problem_.out_residual.data != nullptr; ++lane) {
      const Line out = lanes.line_of(problem_.out, lane);
      const Line residuals = lanes.line_of(problem_.out_residual, lane);
      const Line dout = lanes.line_of(problem_.dout, lane);
      Floats sums{};
      for (int first = 0; first < out.size; first += kLanes)
        sums += residuals.read_residuals(first, out) * dout.read(first);
      for (int n = 0; n < kLanes; ++n) dots[lane] += sums[n];
    }
    return load(dots);
  }

  // Not before they are needed: padding has no queries.
  void pack_keys() {
    const Problem& problem = problem_;
    const Rows& rows = rows_.rows();
    const auto key_of = [&](int n) {
      return Line::of(problem.k, rows.sequence.batch, rows.tokens.begin + n, rows.heads.begin);
    };
    key_lines_.pack_across({problem.k, rows.count(), key_of});
    rows_.for_each([&](int panel, int v, const Lanes& lanes) {
      keys_[panel].pack(v, lanes.lines_of(problem.k));
      values_[panel].pack(v, lanes.lines_of(problem.v));
    });
    has_keys_ = true;
  }

  // A query that saw no key may hold anything, as may its dout; both are packed as zeros.
  void pack_queries(const Tile& tile, int head) {
    const int count = tile.columns.size();
    const int batch = rows_.rows().sequence.batch;
    const int64_t first = QuerySums::index_of(problem_, batch, head, tile.columns.begin);
    std::memcpy(statistics_, sums_.statistics + first, count * sizeof(QueryStatistics));
    statistics_[count] = kKeyless;
    const auto lines_of = [&](const TokenTensor& tensor) {
      return Lines(tensor, count, [&](int n) {
        return statistics_[n].peak == kInfinity ? Line{} : Line::of(tensor, batch, tile.columns.begin + n, head);
      });
    };
    queries_.pack(lines_of(problem_.q));
    douts_.pack(lines_of(problem_.dout));
  }

  SPANATTN_INLINE void set_dscore_line(int query, int panel, int v, Floats dscores) {
    float* words = dscore_lines_[query] + (panel * kPanel + v * kLanes) / kPerWord;
    if constexpr (kPerWord == 1) {
      store(words, dscores);
    } else {
      const Shorts narrowed = to_operands(dscores);
      std::memcpy(words, &narrowed, sizeof(narrowed));
    }
  }

  // A sequence's first keys get the largest weights, from a language model and under any causal mask. The terms of
  // their dk and dv can nearly cancel, so what bfloat16 operands lose of them is added in a second product.
  [[nodiscard]] bool keeps_remainders(int panel, int v) const {
    const Rows& rows = rows_.rows();
    return kPerWord == 2 && panel == 0 && v == 0 && rows.tokens.begin == rows.sequence.whole_queries.begin;
  }

  // Turns the scores and dout . v into the operands of dv, dk and dq.
  template <bool kIsPlain>
  void differentiate_softmax(const Cells& cells, int panel, int v, plan::Interval reach) {
    const ScoreOptions& options = problem_.options;
    const bool drops = !kIsPlain && options.dropout.threshold > 0;
    const bool caps = !kIsPlain && options.softcap > 0;
    const auto exponent_of = [&](int n) { return log2_weight_of(n, v, statistics_[reach.begin + n]); };
    exp2_pairs(0, reach.size(), exponent_of, [&](int even, Floats first, Floats second) __attribute__((always_inline)) {
      Floats weights[2] = {first, second};
      Floats dscores[2];
#pragma GCC unroll 2
      for (int member = 0; member < 2; ++member) {
        const int n = even + member;
        const QueryStatistics query = statistics_[reach.begin + n];
        const Floats weight = weights[member];
        const Floats dscore = weight == 0 ? Floats{} : weight * (dweight_of(n, v, drops) - query.delta);
        if (!kIsPlain && n < reach.size()) add_to_addends(cells, n, dscore);
        weights[member] = drops ? weight * factors_.at[n][v] : weight;
        dscores[member] = caps ? (weight == 0 ? Floats{} : dscore * derivatives_.at[n][v]) : dscore;
        set_dscore_line(reach.begin + n, panel, v, dscores[member]);
      }
      weights_.set_pair(even, v, weights[0], weights[1]);
      dscores_.set_pair(even, v, dscores[0], dscores[1]);
      if (!keeps_remainders(panel, v)) return;
      for (Floats& dscore : dscores) dscore -= from_bfloat16(to_operands(dscore));
      for (Floats& weight : weights) weight -= from_bfloat16(to_operands(weight));
      weight_remainders_.set_pair(even, v, weights[0], weights[1]);
      dscore_remainders_.set_pair(even, v, dscores[0], dscores[1]);
    });
  }

  void add_to_addends(const Cells& cells, int column, Floats dscores) const {
    for (int n = 0; n < problem_.options.addend_count; ++n) {
      const CellTensor& gradient = problem_.options.addends[n].gradient;
      if (gradient.data != nullptr) cells.keys_of(gradient, column).write(0, dscores, true);
    }
  }

  const Problem& problem_;
  [[maybe_unused]] ProductUnit unit_;
  QuerySums sums_;
  Lookahead lookahead_{problem_.q, problem_.dout};
  bool is_plain_ =
      problem_.options.dropout.threshold == 0 && problem_.options.softcap == 0 && problem_.options.addend_count == 0;

  // The job's keys.
  RowLanes rows_;
  bool has_keys_ = false;
  HeadPanel keys_[kPanels];
  HeadPanel values_[kPanels];
  HeadPanel dk_[kPanels];
  HeadPanel dv_[kPanels];
  Matrix<kTileRows> key_lines_;

  // The tile's queries.
  Frames frames_;
  QueryStatistics statistics_[kTileColumns + 1];
  TileLines<true> queries_;
  TileLines<true> douts_;
  HeadPanel outputs_;
  alignas(kCacheLine) float dscore_lines_[kTileColumns + kSpareLines][kDscorePitch];

  // A panel's cells.
  CellPanel weights_;
  CellPanel dscores_;
  CellPanel weight_remainders_;
  CellPanel dscore_remainders_;
  CellPanel derivatives_;
  CellPanel factors_;
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// From scaled products to scores, and which of them dropout keeps. Both passes run this very code, so that the backward
// pass finds each score again to the last bit.
#pragma once

#include "cpu/simd/lanes.hpp"
#include "cpu/simd/math.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// One vector of a panel of cells: its lanes against some of a tile's columns, the first of which is at depth 0.
class Cells {
 public:
  // `heads` are the lanes' query heads.
  Cells(const Problem& problem, const RowLanes& rows, int panel, int v, Ints heads, const Tile& tile,
        plan::Interval reach)
      : problem_(problem),
        options_(problem.options),
        rows_(rows.rows()),
        lanes_(rows.at(panel, v)),
        tile_(tile),
        heads_(heads),
        v_(v),
        skipped_(reach.begin),
        first_(tile.columns.begin + reach.begin),
        count_(reach.size()) {}

  // Hidden cells become -inf, as does the one that makes the count even. `derivatives` takes the softcap's derivative.
  [[gnu::noinline]] void make_scores(CellPanel& cells, CellPanel& derivatives) const {
    if (options_.softcap > 0) cap(cells, derivatives);
    for (int n = 0; n < options_.addend_count; ++n) {
      if (!options_.addends[n].is_mask || tile_.adds_masks) add(options_.addends[n].values, cells);
    }
    if (options_.alibi_slopes.data != nullptr) add_alibi(cells);
    if (tile_.visible != nullptr) hide(cells);
    if (count_ % 2 != 0) cells.at[count_][v_] = broadcast(-kInfinity);
  }

  // 0 for a dropped cell, and dropout's factor for a kept one.
  void draw_dropout(CellPanel& factors) const {
    if (problem_.is_backward) {
      draw<true>(factors);
    } else {
      draw<false>(factors);
    }
  }

  // The backward pass's lanes are neighbouring keys of one head.
  [[nodiscard]] Line keys_of(const CellTensor& tensor, int column) const {
    return {tensor.data, tensor.dtype, lanes_.count,
            tensor.offset(lanes_.batch, heads_[0], first_ + column, lanes_.tokens[0]), tensor.key_stride};
  }

 private:
  void cap(CellPanel& cells, CellPanel& derivatives) const {
    const float softcap = options_.softcap;
    const float reciprocal = 1 / softcap;
    for (int n = 0; n < count_; ++n) {
      const Floats ratio = cells.at[n][v_] * reciprocal;
      const Floats capped = tanh(ratio);
      // Under a huge cap the ratio may have underflowed.
      cells.at[n][v_] = magnitude(ratio) < 0x1p-13F ? cells.at[n][v_] : capped * softcap;
      derivatives.at[n][v_] = 1 - capped * capped;
    }
  }

  void add(const CellTensor& addend, CellPanel& cells) const {
    if (problem_.is_backward) {
      for (int n = 0; n < count_; ++n) cells.at[n][v_] += keys_of(addend, n).read(0);
      return;
    }
    Line lines[kLanes];
    for (int lane = 0; lane < lanes_.count; ++lane) {
      lines[lane] = {addend.data, addend.dtype, count_,
                     addend.offset(lanes_.batch, heads_[lane], lanes_.tokens[lane], first_), addend.key_stride};
    }
    for (int first = 0; first < count_; first += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = lines[lane].read(first);
      transpose(square);
      for (int n = 0; n < kLanes; ++n) cells.at[first + n][v_] += square[n];
    }
  }

  void add_alibi(CellPanel& cells) const {
    const plan::Sequence& sequence = rows_.sequence;
    Floats slopes{};
    for (int lane = 0; lane < kLanes; ++lane) slopes[lane] = options_.alibi_slopes.at(sequence.index, heads_[lane]);
    const Ints distances = (lanes_.tokens - sequence.whole_queries.end) - (first_ - sequence.whole_keys.end);
    for (int n = 0; n < count_; ++n) cells.at[n][v_] -= slopes * magnitude(convert<Floats>(distances - n));
  }

  void hide(CellPanel& cells) const {
    for (int first = 0; first < count_; first += 32) {
      uint32_t words[kLanes];
      uint32_t common = ~0U;
      for (int lane = 0; lane < kLanes; ++lane) {
        words[lane] =
            static_cast<uint32_t>(tile_.visible[lanes_.tokens[lane] - rows_.tokens.begin] >> (skipped_ + first));
        common &= words[lane];
      }
      if (common == ~0U) continue;
      auto bits = load<Words>(words);
      for (int n = first; n < lesser(first + 32, count_); ++n, bits >>= 1) {
        cells.at[n][v_] = (bits & 1) != 0 ? cells.at[n][v_] : broadcast(-kInfinity);
      }
    }
  }

  // The four words of a draw for each lane. The compiler vectorises the loop.
  SPANATTN_INLINE void draw_words(Ints queries, Ints keys, Words (&result)[4]) const {
    const auto seed = static_cast<uint64_t>(*options_.dropout.seed);
    const int sequence = rows_.sequence.index;
    int counters[5][kLanes];
    const Ints parts[5] = {heads_ + options_.dropout.first_head, queries >> 4, queries & 7, keys >> 4, (keys & 7) >> 1};
    std::memcpy(counters, parts, sizeof(counters));
    uint32_t words[4][kLanes];
#pragma omp simd
    for (int n = 0; n < kLanes; ++n) {
      const DropoutDraw drawn = DropoutDraw::of(seed, sequence, counters[0][n], counters[1][n], counters[2][n],
                                                counters[3][n], counters[4][n]);
      words[0][n] = drawn.words[0];
      words[1][n] = drawn.words[1];
      words[2][n] = drawn.words[2];
      words[3][n] = drawn.words[3];
    }
    std::memcpy(result, words, sizeof(words));
  }

  // A draw serves four keys of a lane's query, or two queries of a lane's key.
  template <bool kLanesAreKeys>
  void draw(CellPanel& factors) const {
    const Ints places = lanes_.tokens - rows_.sequence.whole_queries.begin;
    const int first = first_ - rows_.sequence.whole_keys.begin;
    const auto threshold = static_cast<int>(options_.dropout.threshold);
    const Floats factor = broadcast(options_.dropout.factor);
    const auto set = [&](int place, Words bits) {
      if (place < first || place - first > count_ - 1 + count_ % 2) return;
      factors.at[place - first][v_] = bits_as<Ints>(bits & 0xFFFF) < threshold ? Floats{} : factor;
    };
    for (int block = first / 16; block <= (first + count_ - 1) / 16; ++block) {
      for (int n = 0; n < 8; n += kLanesAreKeys ? 1 : 2) {
        const int place = 16 * block + n;
        Words words[4];
        draw_words(kLanesAreKeys ? Ints{} + place : places, kLanesAreKeys ? places : Ints{} + place, words);
        for (int half = 0; half < 2; ++half) {
          if constexpr (kLanesAreKeys) {
            const Words word = (places & 8) == 0 ? words[half] : words[2 + half];
            set(place + 8 * half, (places & 1) == 0 ? word : word >> 16);
          } else {
            const Words word = (places & 8) == 0 ? words[2 * half] : words[2 * half + 1];
            set(place + 8 * half, word);
            set(place + 8 * half + 1, word >> 16);
          }
        }
      }
    }
  }

  const Problem& problem_;
  const ScoreOptions& options_;
  const Rows& rows_;
  const Lanes& lanes_;
  const Tile& tile_;
  Ints heads_;
  int v_;
  int skipped_;  // of the tile's columns
  int first_;    // on the token axis
  int count_;
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

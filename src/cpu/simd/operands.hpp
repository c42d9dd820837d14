// The two layouts that a product's operands are packed in.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/line.hpp"
#include "cpu/simd/product.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// A vector of words from `first` on, which pair neighbouring elements of a line.
SPANATTN_INLINE Floats words_along(const Line& line, int first) {
  return kPerWord == 1 ? line.read(first) : line.stored<Floats, uint16_t>(kPerWord * first);
}

// An odd number of cache lines, which spreads a column over all of the cache's sets.
inline constexpr int kPitch = greater(kMaxHeadSize, kTileRows) + kCacheLine / sizeof(float);

// A token's vector in each line: the layout of a left operand.
template <int kLines>
struct alignas(kCacheLine) Matrix {
  float words[kLines + kSpareLines][kPitch];

  template <class LineOf>
  void pack_along(int count, int size, const LineOf& line_of) {
    for (int n = 0; n < count; ++n) {
      const Line line = line_of(n);
      for (int first = 0; first < words_for(size); first += kLanes) store(words[n] + first, words_along(line, first));
    }
  }

  // A word pairs an element of neighbouring lines.
  template <class LineOf>
  void pack_across(int count, int size, const LineOf& line_of) {
    if constexpr (kPerWord == 1) return pack_along(count, size, line_of);
    for (int n = 0; n < count; n += 2) {
      const Line even = line_of(n);
      const Line odd = n + 1 < count ? line_of(n + 1) : Line{};
      for (int first = 0; first < size; first += kLanes) {
        const auto widened = [&](const Line& line) { return convert<Words>(line.stored<Shorts, uint16_t>(first)); };
        store(words[n / 2] + first, bits_as<Floats>(widened(even) | widened(odd) << 16));
      }
    }
  }
};

// A token in each lane: the layout of a right operand and of a result. Softmax then never sums across lanes.
template <int kDepth>
struct alignas(kCacheLine) Panel {
  Floats at[kDepth][2];

  [[nodiscard]] const float* data() const { return reinterpret_cast<const float*>(at); }

  void clear(int depth) { std::memset(at, 0, depth * sizeof(at[0])); }

  // Two neighbours along the depth, of which `even` is the first, as a right operand.
  SPANATTN_INLINE void set_pair(int even, int v, Floats first, Floats second) {
    if constexpr (kPerWord == 1) {
      at[even][v] = first;
      at[even + 1][v] = second;
    } else {
      at[even / 2][v] = bits_as<Floats>(to_bfloat16(first) | to_bfloat16(second) << 16);
    }
  }

  template <class LineOf>
  void pack(int v, int size, const LineOf& line_of) {
    Line lines[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lines[lane] = line_of(lane);
    for (int first = 0; first < words_for(size); first += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = words_along(lines[lane], first);
      transpose(square);
      for (int n = 0; n < kLanes; ++n) at[first + n][v] = square[n];
    }
  }

  // Writes each lane, times its factor, to its line.
  template <class LineOf>
  void unpack(int v, int size, Floats factors, bool adds, const LineOf& line_of) const {
    Line lines[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lines[lane] = line_of(lane);
    for (int first = 0; first < size; first += kLanes) {
      Floats square[kLanes];
      for (int n = 0; n < kLanes; ++n) square[n] = factors == 0 ? Floats{} : at[first + n][v] * factors;
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) lines[lane].write(first, square[lane], adds);
    }
  }
};

using HeadPanel = Panel<kMaxHeadSize>;
using CellPanel = Panel<kTileColumns>;

inline constexpr int kPanels = kTileRows / kPanel;

// cells = scale * the dot products of `count` lines of a matrix with a panel's lanes.
inline void multiply_cells(const float* lines, int count, const HeadPanel& rows, int vectors, int size, float scale,
                           CellPanel& cells, Lookahead& lookahead) {
  multiply<Steps{.left_line = kPitch, .left_depth = 1, .right_depth = kPanel}>(
      {lines, rows.data(), count, words_for(size), vectors, &lookahead},
      [&cells, scale](int line, int v, Floats sums) { cells.at[line][v] = sums * scale; });
}

// sums = sums * decay + `count` lines of a matrix, packed across, weighted by each lane's cells.
inline void add_weighted(const float* lines, int count, const CellPanel& cells, int vectors, int size,
                         const Floats (&decay)[2], HeadPanel& sums, Lookahead& lookahead) {
  multiply<Steps{.left_line = 1, .left_depth = kPitch, .right_depth = kPanel}>(
      {lines, cells.data(), size, words_for(count), vectors, &lookahead},
      [&sums, &decay](int line, int v, Floats added) { sums.at[line][v] = sums.at[line][v] * decay[v] + added; });
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// The two layouts that a product's operands are packed in.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/line.hpp"
#include "cpu/simd/product.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// Copies a line as words that pair neighbouring elements, and fills their last vector with zeros.
[[gnu::noinline]] inline void copy_words(const Line& given, int size, float* words) {
  const Line line = given;  // which no store can then change
  int first = 0;
  const auto copy_whole_vectors = [&](auto element, auto vector, const auto& to_words) {
    const auto* elements = static_cast<const decltype(element)*>(line.data) + line.offset;
#pragma GCC unroll 4
    for (const int end = line.size / kPerWord / kLanes * kLanes; first < end; first += kLanes) {
      store(words + first, to_words(load<decltype(vector)>(elements + kPerWord * first)));
    }
  };
  if (line.stride == 1 && line.size > 0) {
    if (kPerWord > 1) {
      copy_whole_vectors(uint16_t{}, Floats{}, [](Floats pairs) { return pairs; });
    } else if (line.dtype == SPANATTN_FLOAT32) {
      copy_whole_vectors(float{}, Floats{}, [](Floats values) { return values; });
    } else if (line.dtype == SPANATTN_BFLOAT16) {
      copy_whole_vectors(uint16_t{}, Shorts{}, [](Shorts bits) { return from_bfloat16(bits); });
    } else {
      copy_whole_vectors(uint16_t{}, Shorts{}, [](Shorts bits) { return from_float16(bits); });
    }
  }
  for (; first < words_for(size); first += kLanes) {
    store(words + first, kPerWord == 1 ? line.read(first) : line.stored<Floats, uint16_t>(kPerWord * first));
  }
}

// An odd number of cache lines, which spreads a column over all of the cache's sets.
inline constexpr int kPitch = greater(kMaxHeadSize, kTileRows) + kCacheLine / sizeof(float);

// A token's vector in each line: the layout of a left operand.
template <int kLines>
struct alignas(kCacheLine) Matrix {
  float words[kLines + kSpareLines][kPitch];

  template <class LineOf>
  void pack_along(int count, int size, const LineOf& line_of) {
    for (int n = 0; n < count; ++n) copy_words(fetch(n, count, line_of), size, words[n]);
  }

  // A word pairs an element of neighbouring lines.
  template <class LineOf>
  void pack_across(int count, int size, const LineOf& line_of) {
    if constexpr (kPerWord == 1) return pack_along(count, size, line_of);
    for (int n = 0; n < count; n += 2) {
      const Line even = fetch(n, count, line_of);
      const Line odd = n + 1 < count ? fetch(n + 1, count, line_of) : Line{};
      for (int first = 0; first < size; first += kLanes) {
        const auto widened = [&](const Line& line) { return widen(line.stored<Shorts, uint16_t>(first)); };
        store(words[n / 2] + first, bits_as<Floats>(widened(even) | widened(odd) << 16));
      }
    }
  }

 private:
  // For the lines that no lookahead has reached, as when there are too few rows to hide it behind.
  template <class LineOf>
  SPANATTN_INLINE static Line fetch(int n, int count, const LineOf& line_of) {
    constexpr int kAhead = 8;
    if (n + kAhead < count) line_of(n + kAhead).prefetch();
    return line_of(n);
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
    Matrix<kLanes> lines;
    lines.pack_along(kLanes, size, line_of);
    for (int first = 0; first < words_for(size); first += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(lines.words[lane] + first);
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

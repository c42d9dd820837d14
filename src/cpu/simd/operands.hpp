// The layouts that a product's operands are packed in.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/lines.hpp"

#ifdef SPANATTN_AMX
#include "cpu/simd/amx_product.hpp"
#else
#include "cpu/simd/vector_product.hpp"
#endif

namespace spanattn::cpu::SPANATTN_LEVEL {

// An odd number of cache lines, which spreads a column over all of the cache's sets.
SPANATTN_INLINE constexpr int pitch_of(int words) { return words + kCacheLine / static_cast<int>(sizeof(float)); }

// Products are faster the closer their lines lie, so a wide head is stored in slabs of so many words. The bfloat16
// products sum a head in one go, and need it whole.
inline constexpr int kSlab = kPerWord == 1 ? 128 : kMaxHeadSize;
inline constexpr int kPitch = pitch_of(kSlab);

// A token's vector in each line: the layout of a left operand.
template <int kLines>
class alignas(kCacheLine) Matrix {
 public:
  // The rest of that word's slab follows it.
  [[nodiscard]] const float* at(int line, int word) const { return slabs_[word / kSlab][line] + word % kSlab; }
  [[nodiscard]] float* at(int line, int word) { return slabs_[word / kSlab][line] + word % kSlab; }

  // A word pairs neighbouring elements, and zeros fill a line's last vector.
  [[gnu::noinline, gnu::flatten]] void pack_along(const Lines& lines) {
    const int count = lines.count();
    const int words = words_for(lines.size());
    lines.specialise([&](const auto& line_of) {
      for (int n = 0; n < count; ++n) {
        const Line line = fetch(n, count, line_of);
        for (int slab = 0; slab < words; slab += kSlab) {
          float* to = at(n, slab);
          for (int first = slab; first < lesser(slab + kSlab, words); first += kLanes, to += kLanes) {
            store(to, kPerWord == 1 ? line.read(first) : line.stored<Floats, uint16_t>(kPerWord * first));
          }
        }
      }
    });
  }

  // A word pairs an element of neighbouring lines.
  [[gnu::flatten]] void pack_across(const Lines& lines) {
    if constexpr (kPerWord == 1) return pack_along(lines);
    const int count = lines.count();
    const int size = lines.size();
    lines.specialise([&](const auto& line_of) {
      for (int n = 0; n < count; n += 2) {
        const Line even = fetch(n, count, line_of);
        const Line odd = n + 1 < count ? fetch(n + 1, count, line_of) : even.slice(0, 0);
        for (int first = 0; first < size; first += kLanes) {
          const auto widened = [&](const Line& line) { return widen(line.stored<Shorts, uint16_t>(first)); };
          store(at(n / 2, first), bits_as<Floats>(widened(even) | widened(odd) << 16));
        }
      }
    });
  }

 private:
  // For the lines that no lookahead has reached, as when there are too few rows to hide it behind.
  template <class LineOf>
  SPANATTN_INLINE static Line fetch(int n, int count, const LineOf& line_of) {
    constexpr int kAhead = 8;
    for (int ahead = n == 0 ? 1 : kAhead; ahead <= kAhead && n + ahead < count; ++ahead) line_of(n + ahead).prefetch();
    return line_of(n);
  }

  float slabs_[ceil_div(kMaxHeadSize, kSlab)][kLines + kSpareLines][kPitch];
};

// A tile's tokens as the left operand of a sum across them and, if kBothWays, also of sums along their vectors.
#ifdef SPANATTN_AMX
// AMX reads a left operand only along its lines, so this is the transpose of what pack_across gives.
template <bool /*kBothWays*/>
class TileLines {
  static constexpr int kAcrossPitch = kTileColumns / 2 + kDepthStep;

 public:
  static constexpr Steps kAcross{.left_line = kAcrossPitch, .left_depth = 1, .right_depth = kPanel};

  [[nodiscard]] const Matrix<kTileColumns>& along() const { return along_; }
  [[nodiscard]] const float* across(int line, int element) const { return across_[element] + line / 2; }

  void pack(const Lines& lines) {
    along_.pack_along(lines);
    if (lines.count() % 2 != 0) std::memset(along_.at(lines.count(), 0), 0, sizeof(float) * kSlab);
    for (int line = 0; line < lines.count(); line += 2 * kLanes) {
      for (int word = 0; word < words_for(lines.size()); word += kLanes) {
        transpose_member<0>(line, word);
        transpose_member<1>(line, word);
      }
    }
  }

 private:
  // The even or the odd elements of a vector of words, from each of two vectors of lines.
  template <int kMember>
  SPANATTN_INLINE void transpose_member(int line, int word) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int n = 0; n < kLanes; ++n) {
      const auto even = load<Words>(along_.at(line + 2 * n, word));
      const auto odd = load<Words>(along_.at(line + 2 * n + 1, word));
      square[n] = bits_as<Floats>(kMember == 0 ? (even & 0xFFFF) | odd << 16 : even >> 16 | (odd & 0xFFFF0000U));
    }
    transpose(square);
#pragma GCC unroll 16
    for (int n = 0; n < kLanes; ++n) store(across_[2 * (word + n) + kMember] + line / 2, square[n]);
  }

  Matrix<kTileColumns> along_;
  alignas(kCacheLine) float across_[kMaxHeadSize][kAcrossPitch];
};
#else
template <bool kBothWays>
class TileLines {
  static constexpr bool kPacksTwice = kBothWays && kPerWord > 1;

 public:
  static constexpr Steps kAcross{.left_line = 1, .left_depth = kPitch, .right_depth = kPanel};

  [[nodiscard]] const Matrix<kTileColumns>& along() const { return packings_[kPacksTwice ? 1 : 0]; }
  [[nodiscard]] const float* across(int line, int element) const { return packings_[0].at(line / kPerWord, element); }

  void pack(const Lines& lines) {
    if constexpr (kPacksTwice) packings_[1].pack_along(lines);
    packings_[0].pack_across(lines);
  }

 private:
  Matrix<kTileColumns> packings_[kPacksTwice ? 2 : 1];
};
#endif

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
      at[even / 2][v] = bits_as<Floats>(to_operand_pairs(first, second));
    }
  }

  // Lanes without a line get zeros.
  [[gnu::noinline]] void pack(int v, const Lines& lines) {
    Matrix<kLanes> matrix;
    matrix.pack_along(lines);
    for (int first = 0; first < words_for(lines.size()); first += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = lane < lines.count() ? load(matrix.at(lane, first)) : Floats{};
      transpose(square);
      for (int n = 0; n < kLanes; ++n) at[first + n][v] = square[n];
    }
  }

  // Writes each lane, times its factor, to its line.
  void unpack(int v, Floats factors, bool adds, const Lines& lines) const {
    unpack(v, factors, lines, [adds](const Line& line, int first, Floats values) { line.write(first, values, adds); });
  }

  template <class Write>
  [[gnu::noinline, gnu::flatten]] void unpack(int v, Floats factors, const Lines& lines, const Write write) const {
    const int count = lines.count();
    lines.specialise([&](const auto& line_of) {
      // Stores would wait for their cache lines one by one.
      for (int lane = 0; lane < count; ++lane) line_of(lane).prefetch();
      for (int first = 0; first < lines.size(); first += kLanes) {
        Floats square[kLanes];
        for (int n = 0; n < kLanes; ++n) square[n] = factors == 0 ? Floats{} : at[first + n][v] * factors;
        transpose(square);
        for (int lane = 0; lane < count; ++lane) write(line_of(lane), first, square[lane]);
      }
    });
  }
};

using HeadPanel = Panel<kMaxHeadSize>;
using CellPanel = Panel<kTileColumns>;

inline constexpr int kPanels = kTileRows / kPanel;

// A sum's rounding error grows with its length, so a wide head's dot products are summed in stretches of so many words.
SPANATTN_INLINE int stretch_of(int depth) { return kPerWord == 1 && depth > 128 ? 64 : depth; }

// cells = scale * the dot products of some lines of a matrix with a panel's lanes.
template <int kLines>
void multiply_cells(const Matrix<kLines>& matrix, plan::Interval lines, const HeadPanel& rows, int vectors, int size,
                    float scale, CellPanel& cells, Lookahead& lookahead) {
  const int depth = ceil_div(words_for(size), kDepthStep) * kDepthStep;  // both are packed with zeros that far
  const int stretch = stretch_of(depth);
  const auto multiply_from = [&](int first, const auto& take) {
    multiply<Steps{.left_line = kPitch, .left_depth = 1, .right_depth = kPanel}>(
        {matrix.at(lines.begin, first), rows.data() + first * kPanel, lines.size(), lesser(stretch, depth - first),
         vectors, &lookahead},
        take);
  };
  multiply_from(0, [&cells, scale](int line, int v, Floats sums) { cells.at[line][v] = sums * scale; });
  for (int first = stretch; first < depth; first += stretch) {
    multiply_from(first, [&cells, scale](int line, int v, Floats sums) {
      cells.at[line][v] = fused(sums, broadcast(scale), cells.at[line][v]);
    });
  }
}

// sums = sums * decay + some of a tile's lines, weighted by each lane's cells.
template <bool kBothWays>
void add_weighted(const TileLines<kBothWays>& tile, plan::Interval lines, const CellPanel& cells, int vectors, int size,
                  const Floats (&decay)[2], HeadPanel& sums, Lookahead& lookahead) {
  for (int first = 0; first < size; first += kSlab) {
    multiply<TileLines<kBothWays>::kAcross>({tile.across(lines.begin, first), cells.data(), lesser(size - first, kSlab),
                                             words_for(lines.size()), vectors, &lookahead},
                                            [slab = sums.at + first, &decay](int line, int v, Floats added) {
                                              slab[line][v] = fused(slab[line][v], decay[v], added);
                                            });
  }
}

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// The products of a job whose rows fill at most half a vector, as in decoding.
//
// Such rows cannot pay for packing a tile, and would leave most lanes idle. So these read K and V where they lie, with
// keys or elements in the lanes. Each sum keeps the order that it has in operands.hpp, and so its bits.
#pragma once

#include <cstddef>

#include "cpu/simd/operands.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

#ifdef SPANATTN_AMX
inline constexpr int kFewRows = 0;  // vectors cannot round as AMX does
#else
inline constexpr int kFewRows = kLanes / 2;
#endif

// A tile's keys or values.
class LinesInPlace {
 public:
  static bool suits(const Problem& problem, const Rows& rows) {
    const auto can_read = [](const TokenTensor& tensor) {
      return tensor.element_stride == 1 && tensor.size > 0 && tensor.size % (kPerWord * kLanes) == 0;
    };
    return rows.count() <= kFewRows && can_read(problem.k) && can_read(problem.v);
  }

  explicit LinesInPlace(const TokenTensor& tensor) : dtype_(tensor.dtype), size_(tensor.size) {}

  template <class LineOf>
  void find(int count, const LineOf& line_of) {
    static constexpr char kZeros[4 * kMaxHeadSize] = {};
    const int width = dtype_ == SPANATTN_FLOAT32 ? 4 : 2;
    for (int n = 0; n < count; ++n) {
      const Line line = line_of(n);
      lines_[n] = static_cast<const char*>(line.data) + line.offset * width;
    }
    for (int n = count; n < count + kLanes + kAhead; ++n) lines_[n] = kZeros;
  }

  // As multiply_cells in operands.hpp, for the first `count` lanes of `rows`.
  void multiply_cells(plan::Interval lines, const HeadPanel& rows, int count, float scale, CellPanel& cells) const {
    const int depth = words_for(size_);
    const int stretch = stretch_of(depth);
    specialise(count, [&]<int kRows, int kDtype>() {
      for (int line = 0; line < lines.size(); line += kLanes) {
        auto* own = cells.at + line;
        for (int n = 0; n < kLanes; ++n) own[n][0] = Floats{};
        for (int first = 0; first < depth; first += stretch) {
          Floats sums[kLanes] = {};
          add_dots<kRows, kDtype>(lines.begin + line, rows, {first, lesser(first + stretch, depth)}, sums);
          transpose(sums);
          for (int n = 0; n < kLanes; ++n) own[n][0] = fused(sums[n], broadcast(scale), own[n][0]);
        }
      }
    });
  }

  // As add_weighted in operands.hpp, for the first `count` lanes of `cells`.
  void add_weighted(plan::Interval lines, const CellPanel& cells, int count, Floats decay, HeadPanel& sums) const {
    specialise(count, [&]<int kRows, int kDtype>() {
      constexpr int kVectors = lesser(kCommonHeadSize / kLanes, kLanes / kRows);
      for (int first = 0; first < size_; first += kVectors * kLanes) {
        Floats added[kVectors][kRows] = {};
        for (int line = 0; line < lines.size(); line += kPerWord) {
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            const Floats words = across<kDtype>(lines.begin + line, lesser(first + v * kLanes, size_ - kLanes));
#pragma GCC unroll 8
            for (int row = 0; row < kRows; ++row)
              added[v][row] =
                  multiply_add(words, broadcast_word(cells.data() + line / kPerWord * kPanel + row), added[v][row]);
          }
        }
        for (int v = 0; v < kVectors && first + v * kLanes < size_; ++v) {
          Floats square[kLanes] = {};
          for (int row = 0; row < kRows; ++row) square[row] = added[v][row];
          transpose(square);
          for (int n = 0; n < kLanes; ++n) {
            Floats& sum = sums.at[first + v * kLanes + n][0];
            sum = fused(sum, decay, square[n]);
          }
        }
      }
    });
  }

 private:
  static constexpr int kAhead = kLanes;       // lines
  static constexpr int kCommonHeadSize = 64;  // the smallest; taking more elements at once would waste work on it

  // Calls `run<kRows, kDtype>()` with the least power of two that holds `count`.
  template <int kRows = 1, class Run>
  SPANATTN_INLINE void specialise(int count, const Run& run) const {
    if constexpr (kRows < kFewRows) {
      if (count > kRows) return specialise<2 * kRows>(count, run);
    }
    if constexpr (kPerWord == 1) {
      if (dtype_ == SPANATTN_FLOAT32) return run.template operator()<kRows, SPANATTN_FLOAT32>();
      if (dtype_ == SPANATTN_FLOAT16) return run.template operator()<kRows, SPANATTN_FLOAT16>();
    }
    run.template operator()<kRows, SPANATTN_BFLOAT16>();
  }

  // With int indices, g++ works out each line's place in `lines_` anew.
  template <class Vector>
  [[nodiscard]] SPANATTN_INLINE Vector read(ptrdiff_t line, ptrdiff_t byte) const {
    __builtin_prefetch(lines_[line + kAhead] + byte);
    return load<Vector>(lines_[line] + byte);
  }

  // These two give the words that Matrix would pack.
  template <int kDtype>
  [[nodiscard]] SPANATTN_INLINE Floats along(ptrdiff_t line, ptrdiff_t word) const {
    if (kDtype == SPANATTN_FLOAT32 || kPerWord > 1) return read<Floats>(line, 4 * word);
    const auto halves = read<Shorts>(line, 2 * word);
    return kDtype == SPANATTN_BFLOAT16 ? from_bfloat16(halves) : from_float16(halves);
  }
  template <int kDtype>
  [[nodiscard]] SPANATTN_INLINE Floats across(ptrdiff_t line, ptrdiff_t element) const {
    if (kPerWord == 1) return along<kDtype>(line, element);
    return bits_as<Floats>(widen(read<Shorts>(line, 2 * element)) | widen(read<Shorts>(line + 1, 2 * element)) << 16);
  }

  // Each row's vector has a lane for each of the keys from `line` on.
  template <int kRows, int kDtype>
  SPANATTN_INLINE void add_dots(ptrdiff_t line, const HeadPanel& rows, plan::Interval words, Floats* sums) const {
    for (int word = words.begin; word < words.end; word += kLanes) {
      // Or g++ would copy the 32 addresses to the stack before the loop.
      if constexpr (kLanes == 16) asm volatile("" : "+r"(line));
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int n = 0; n < kLanes; ++n) square[n] = along<kDtype>(line + n, word);
      transpose(square);
#pragma GCC unroll 16
      for (int n = 0; n < kLanes; ++n) {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row)
          sums[row] = multiply_add(square[n], broadcast_word(rows.data() + (word + n) * kPanel + row), sums[row]);
      }
    }
  }

  int dtype_;
  int size_;
  const char* lines_[kTileColumns + kLanes + kAhead];
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

// Tiles in shared memory: copying them in and out, and multiplying by them.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragments.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::sm80 {

using cuda::Accumulator;
using cuda::kWarpRows;
using cuda::SwizzledTile;
using cuda::WarpTeam;
using plan::Interval;
using ptx::Element;

// The vectors of a tensor that some of a tile's rows hold.
struct TileRows {
  const TokenTensor& tensor;
  int64_t head_offset;  // of the batch row and head
  int origin;           // the token that the tile's first row would hold
  Interval rows;

  template <class Value = uint16_t>
  SPANATTN_DEVICE Value* vector(int row) const {
    return static_cast<Value*>(tensor.data) + head_offset + (origin + row) * tensor.token_stride;
  }
};

// The slots of a paged sequence that a tile's rows hold.
struct PagedRows {
  const Pages& pages;
  int sequence;
  int head;
  uint32_t origin;  // the slot that the tile's first row would hold

  // Each lane looks up one of the rows that its eight will load, so that the table is waited for once.
  template <int kThreads>
  SPANATTN_DEVICE Pages::Place look_up(Interval rows, int thread) const {
    const int row = (thread >> 3) + (thread & 7) * (kThreads / 8);
    return pages.place(sequence, origin + greater(rows.begin, lesser(row, rows.end - 1)));
  }
};

// These are by a whole block; await_copies() and a barrier must follow. The other rows and columns become zeros.
// `offset_of(row)` is asked only for the given rows, and those from `end_row` on are left as they are.
template <int kThreads, int kRows, int kColumns, class OffsetOf>
SPANATTN_DEVICE void start_gather(SwizzledTile<kRows, kColumns>& tile, const TokenTensor& tensor, Interval rows,
                                  int thread, const OffsetOf& offset_of, int end_row = kRows) {
  const int column = (thread & 7) * 8;
#pragma unroll 1
  for (int row = thread >> 3; row < end_row; row += kThreads / 8) {
    const bool is_given = rows.contains({row, row + 1});
    const uint16_t* values = static_cast<const uint16_t*>(tensor.data) + (is_given ? offset_of(row) : 0);
    const int size = is_given ? tensor.size - column : 0;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int given = greater(0, lesser(size - panel * cuda::kPanelColumns, 8));
      ptx::copy_chunk(tile.address(panel, row) + ((thread ^ row) & 7) * 16,
                      values + (given > 0 ? panel * cuda::kPanelColumns + column : 0), 2 * given);
    }
  }
}

// Of all the tile's rows, without a branch. Vectors that are narrower than the tile must end at a multiple of 8.
template <int kThreads, bool kMayBeNarrow, int kRows, int kColumns>
SPANATTN_DEVICE void start_full_load(SwizzledTile<kRows, kColumns>& tile, const TileRows& from, int thread) {
  constexpr int kRowsAPass = kThreads / 8;
  const int row = thread >> 3;
  const uint32_t to = tile.address(0, row) + ((thread ^ row) & 7) * 16;
  const uint16_t* values = from.vector(row) + (thread & 7) * 8;
  const int64_t pass_stride = kRowsAPass * from.tensor.token_stride;
#pragma unroll
  for (int first = 0; first < kRows; first += kRowsAPass, values += pass_stride) {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const uint32_t chunk = tile.moved(to, 8 * panel + first % 8) + first * tile.kRowBytes;
      const int column = panel * cuda::kPanelColumns;
      if constexpr (kMayBeNarrow) {
        ptx::copy_chunk_if(column + (thread & 7) * 8 < from.tensor.size, chunk, values + column);
      } else {
        ptx::copy_chunk(chunk, values + column);
      }
    }
  }
}

template <int kThreads, int kRows, int kColumns>
SPANATTN_DEVICE void start_load(SwizzledTile<kRows, kColumns>& tile, const TileRows& from, int thread) {
  if (from.rows.end - from.rows.begin != kRows || from.tensor.size != kColumns) {
    return start_gather<kThreads>(tile, from.tensor, from.rows, thread, [&](int row) {
      return from.head_offset + (from.origin + row) * from.tensor.token_stride;
    });
  }
  start_full_load<kThreads, /*kMayBeNarrow=*/kColumns % cuda::kPanelColumns != 0>(tile, from, thread);
}

// `place` is from.look_up().
template <int kThreads, int kRows, int kColumns>
SPANATTN_DEVICE void start_load(SwizzledTile<kRows, kColumns>& tile, const TokenTensor& cache, const PagedRows& from,
                                Pages::Place place, Interval rows, int thread) {
  constexpr int kRowsAPass = kThreads / 8;
  static_assert(kRows <= 8 * kRowsAPass && kRows % kRowsAPass == 0);
  const int64_t own = cache.offset(place.page, place.token, from.head);
  const int column = (thread & 7) * 8;
  const uint32_t to = tile.address(0, thread >> 3) + ((thread ^ thread >> 3) & 7) * 16;
#pragma unroll
  for (int pass = 0; pass < kRows / kRowsAPass; ++pass) {
    const int row = (thread >> 3) + pass * kRowsAPass;
    const uint16_t* values = static_cast<const uint16_t*>(cache.data) + __shfl_sync(cuda::kAllLanes, own, pass, 8);
    const int size = rows.contains({row, row + 1}) ? cache.size - column : 0;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int given = greater(0, lesser(size - panel * cuda::kPanelColumns, 8));
      ptx::copy_chunk(to + panel * tile.kPanelBytes + pass * kRowsAPass * tile.kRowBytes,
                      values + (given > 0 ? panel * cuda::kPanelColumns + column : 0), 2 * given);
    }
  }
}

// Of bytes that lie in global memory as they are to lie in shared memory.
template <int kThreads, int kBytes>
SPANATTN_DEVICE void start_copy(void* to, const void* from, int thread) {
  static_assert(kBytes % (16 * kThreads) == 0);
#pragma unroll
  for (int first = 0; first < kBytes; first += 16 * kThreads)
    ptx::copy_chunk(ptx::shared_address(to) + 16 * thread + first,
                    static_cast<const uint4*>(from) + thread + first / 16);
}

// By kThreads threads, to a tensor whose size is a multiple of 8.
template <int kThreads, int kRows, int kColumns>
SPANATTN_DEVICE void store_rows(const SwizzledTile<kRows, kColumns>& tile, const TileRows& to, int thread) {
#pragma unroll 2
  for (int row = to.rows.begin + (thread >> 3); row < to.rows.end; row += kThreads / 8) {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int chunk = 8 * panel + (thread & 7);
      if (8 * chunk < to.tensor.size) reinterpret_cast<uint4*>(to.vector(row))[chunk] = tile.chunk(row, chunk);
    }
  }
}

// A warp's part of a tile. It has every kStride-th 16 columns from the step-th, whose index shares no bit with theirs.
template <class Tile, int kStride = 1>
struct TilePart {
  const Tile& tile;
  int first_row;
  int first_step;
  int lane;

  // Into the m-th 16 rows and the part's step-th 16 columns.
  SPANATTN_DEVICE void store(const uint32_t (&matrix)[4], int m, int step) const {
    const uint32_t first =
        tile.moved(tile.address(0, first_row + (lane >> 2)) + (lane >> 2) * 16 + (lane & 3) * 4, 2 * first_step);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      ptx::store_shared(tile.moved(first, 2 * kStride * step + n / 2) + (kWarpRows * m + 8 * (n % 2)) * tile.kRowBytes,
                        matrix[n]);
    }
  }

  // Rounds a fragment's first kSteps x 16 columns into the m-th 16 rows.
  template <Element kElement, int kSteps, int kColumns>
  SPANATTN_DEVICE void store(int m, const Accumulator<kColumns>& fragment) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t matrix[4];
      fragment.template round_step<kElement>(step, matrix);
      store(matrix, m, step);
    }
  }

  // The sides of a product, as functions that load a 16 x 16 matrix. Each names how it reads the part: a left side
  // by its rows and then the depth, a right side by the depth and then its columns.
  SPANATTN_DEVICE auto left() const { return reader</*kIsLeft=*/true, /*kIsDeepInRows=*/false>(); }
  SPANATTN_DEVICE auto left_transposed() const { return reader<true, true>(); }
  SPANATTN_DEVICE auto right() const { return reader<false, true>(); }
  SPANATTN_DEVICE auto right_transposed() const { return reader<false, false>(); }

 private:
  template <bool kIsLeft, bool kIsDeepInRows>
  SPANATTN_DEVICE auto reader() const {
    // The order of the four quarters, such that each mma finds its operands in neighbouring registers.
    const int lower = kIsLeft != kIsDeepInRows ? lane >> 3 & 1 : lane >> 4;
    const int later = kIsLeft != kIsDeepInRows ? lane >> 4 : lane >> 3 & 1;
    const uint32_t first =
        tile.moved(tile.address(0, first_row + 8 * lower + (lane & 7)) + (later ^ (lane & 7)) * 16, 2 * first_step);
    return [first](uint32_t (&matrix)[4], int across, int deep) {
      if constexpr (kIsDeepInRows) {
        ptx::load_matrix_transposed(matrix, Tile::moved(first, 2 * kStride * across) + 16 * deep * Tile::kRowBytes);
      } else {
        ptx::load_matrix(matrix, Tile::moved(first, 2 * kStride * deep) + 16 * across * Tile::kRowBytes);
      }
    };
  }
};

// result += left right. Several fragments share each read of the right side, which is what shared memory is short of.
// With kWidth, the right side has only so many columns.
template <Element kElement, int kDepth, int kWidth = plan::kMaxTokens, int kColumns, int kFragments, class Left,
          class Right>
SPANATTN_DEVICE void multiply(Accumulator<kColumns> (&result)[kFragments], const Left& left, const Right& right) {
#pragma unroll
  for (int deep = 0; deep < kDepth / 16; ++deep) {
    uint32_t a[kFragments][4];
#pragma unroll
    for (int m = 0; m < kFragments; ++m) left(a[m], m, deep);
#pragma unroll
    for (int n = 0; n < lesser(kColumns, kWidth) / 16; ++n) {
      uint32_t b[4];
      right(b, n, deep);
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        ptx::mma<kElement>(result[m].values + 8 * n, a[m], b);
        ptx::mma<kElement>(result[m].values + 8 * n + 4, a[m], b + 2);
      }
    }
  }
}

// Fragments in registers as the left side of a product.
template <int kColumns, int kFragments>
SPANATTN_DEVICE auto left_of(const cuda::Operand<kColumns> (&fragments)[kFragments]) {
  return [&](uint32_t (&matrix)[4], int m, int deep) {
#pragma unroll
    for (int n = 0; n < 4; ++n) matrix[n] = fragments[m].steps[deep][n];
  };
}

template <int kCount, class Visit>
SPANATTN_DEVICE void unrolled(const Visit& visit) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) visit(n);
}

}  // namespace spanattn::sm80

// Filling a tile with rows that each have a place of their own. Eight neighbouring threads share a row.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::cuda {

// Copies are by all the threads, and asynchronous. Unused rows, and columns that a tensor lacks, become zeros.
template <int kThreads, int kRows>
struct GatheredRows {
  static constexpr int kRowsAPass = kThreads / 8;
  static constexpr int kPasses = kRows / kRowsAPass;
  static_assert(kPasses <= 8 && kRows % kRowsAPass == 0 && kRowsAPass % 8 == 0);

  // Each thread looks up one of the rows that its eight will load, so that a table is waited for once.
  SPANATTN_DEVICE static int own_row(int thread) { return (thread >> 3) + (thread & 7) % kPasses * kRowsAPass; }

  template <class Value>
  SPANATTN_DEVICE const Value* own_vector(const TokenTensor& tensor) const {
    return place.page < 0 ? nullptr
                          : static_cast<const Value*>(tensor.data) + tensor.offset(place.page, place.token, head);
  }

  // What the thread that looked up this pass's row has.
  template <class Value>
  SPANATTN_DEVICE static const Value* of_pass(const Value* own, int pass) {
    if (kPasses == 1) return own;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only integers can be shuffled
    return reinterpret_cast<const Value*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), pass, 8));
  }

  SPANATTN_DEVICE int column() const { return (thread & 7) * 8; }

  // In the thread's row of a pass: of any chunk of a panel, or of the thread's own.
  template <class Tile>
  SPANATTN_DEVICE uint32_t address(const Tile& tile, int pass, int panel, int chunk) const {
    return tile.address(panel, pass * kRowsAPass + (thread >> 3)) + ((chunk ^ thread >> 3) & 7) * 16;
  }
  template <class Tile>
  SPANATTN_DEVICE uint32_t address(const Tile& tile, int pass, int panel) const {
    return address(tile, pass, panel, thread);
  }

  // Of any head size.
  template <class Tile>
  SPANATTN_DEVICE void copy(Tile& tile, const TokenTensor& tensor) const {
    const auto* own = own_vector<uint16_t>(tensor);
    if (tensor.size % 8 == 0)
      return copy_panels<0, Tile::kPanels>(tile, tensor.size, [&](int pass) { return of_pass(own, pass); });
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* values = of_pass(own, pass);
      const int size = values == nullptr ? 0 : tensor.size;
#pragma unroll 1
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        const int first = panel * kPanelColumns + column();
        ptx::copy_chunk(address(tile, pass, panel), values + first, 2 * clamp_to(size - first, 0, 8));
      }
    }
  }

  // Asks L2 for some bytes of the thread's own row, which it shares with the others that looked that up.
  SPANATTN_DEVICE void prefetch(const void* own, int bytes) const {
    constexpr int kLine = 128;
    if (place.page < 0 || bytes == 0) return;
#pragma unroll 1
    for (int at = (thread & 7) / kPasses * kLine; at < bytes + kLine - 1; at += greater(8 / kPasses, 1) * kLine)
      ptx::prefetch_line(static_cast<const uint8_t*>(own) + lesser(at, bytes - 1));
  }

  // The rest are for head sizes that are multiples of 8.
  struct Vectors {
    const uint16_t* in_pass[kPasses];

    SPANATTN_DEVICE const uint16_t* operator()(int pass) const { return in_pass[pass]; }
  };

  SPANATTN_DEVICE Vectors vectors(const TokenTensor& tensor) const {
    Vectors result;
    const auto* own = own_vector<uint16_t>(tensor);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) result.in_pass[pass] = of_pass(own, pass);
    return result;
  }

  template <int kFirst, int kEnd, class Tile, class VectorIn>
  SPANATTN_DEVICE void copy_panels(Tile& tile, int head_size, const VectorIn& vector_in) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* values = vector_in(pass);
      const int size = values == nullptr ? 0 : head_size - column();
#pragma unroll
      for (int panel = kFirst; panel < kEnd; ++panel)
        ptx::copy_chunk_if(panel * kPanelColumns < size, address(tile, pass, panel),
                           values + column() + panel * kPanelColumns);
    }
  }

  // Each row is its vector in `first`, and then that in `second`.
  template <int kFirst, int kEnd, class Tile>
  SPANATTN_DEVICE void copy_joined(Tile& tile, const TokenTensor& first, const TokenTensor& second) const {
    const auto* own_first = own_vector<uint16_t>(first);
    const auto* own_second = own_vector<uint16_t>(second);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* front = of_pass(own_first, pass);
      const uint16_t* back = of_pass(own_second, pass) - first.size;
      const int size = front == nullptr ? 0 : first.size + second.size;
#pragma unroll
      for (int panel = kFirst; panel < kEnd; ++panel) {
        const int channel = panel * kPanelColumns + column();
        ptx::copy_chunk_if(channel < size, address(tile, pass, panel), (channel < first.size ? front : back) + channel);
      }
    }
  }

  Pages::Place place;  // of own_row(); its page is negative if the row is unused
  int head;
  int thread;
};

}  // namespace spanattn::cuda

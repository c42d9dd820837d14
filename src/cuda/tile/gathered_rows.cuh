// Filling a tile with rows that each have a place of their own. Eight neighbouring threads share a row.
#pragma once

#include "core/stored_keys.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::cuda {

// Eight e4m3, times the scale if there is one. Without it the result is exact.
template <ptx::Element kElement, class... Scale>
SPANATTN_DEVICE uint4 widened(uint2 bytes, Scale... scale) {
  const auto pair = [&](uint32_t word, bool last) {
    constexpr auto kHalf = ptx::Element::kFloat16;
    const uint32_t halves = ptx::widen_e4m3(word, last);
    if constexpr (kElement == kHalf && sizeof...(scale) == 0) return halves;
    return ptx::pack<kElement>((ptx::unpack<kHalf>(halves, false) * ... * scale),
                               (ptx::unpack<kHalf>(halves, true) * ... * scale));
  };
  return {pair(bytes.x, false), pair(bytes.x, true), pair(bytes.y, false), pair(bytes.y, true)};
}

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
    return reinterpret_cast<const Value*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), pass, 8));
  }

  SPANATTN_DEVICE Pages::Place place_in(int pass) const {
    return {__shfl_sync(kAllLanes, place.page, pass, 8), __shfl_sync(kAllLanes, place.token, pass, 8)};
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
    if (tensor.size % 8 == 0) return copy_panels<0, Tile::kPanels>(tile, tensor);
    const uint16_t* own = own_vector<uint16_t>(tensor);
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

  // The rest are for head sizes that are multiples of 8.
  template <int kFirst, int kEnd, class Tile>
  SPANATTN_DEVICE void copy_panels(Tile& tile, const TokenTensor& tensor) const {
    const uint16_t* own = own_vector<uint16_t>(tensor);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* values = of_pass(own, pass);
      const int size = values == nullptr ? 0 : tensor.size - column();
#pragma unroll
      for (int panel = kFirst; panel < kEnd; ++panel)
        ptx::copy_chunk_if(panel * kPanelColumns < size, address(tile, pass, panel),
                           values + column() + panel * kPanelColumns);
    }
  }

  // Each row is its vector in `first`, and then that in `second`.
  template <int kFirst, int kEnd, class Tile>
  SPANATTN_DEVICE void copy_joined(Tile& tile, const TokenTensor& first, const TokenTensor& second) const {
    const uint16_t* own_first = own_vector<uint16_t>(first);
    const uint16_t* own_second = own_vector<uint16_t>(second);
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

// Some panels of an 8-bit cache's rows, on their way through registers. Loading needs no room in the tile yet.
template <class Rows, int kFirst, int kEnd>
class NarrowPanels {
 public:
  SPANATTN_DEVICE NarrowPanels(const Rows& rows, const TokenTensor& tensor, KeyFormat format)
      : rows_(rows), tensor_(tensor), format_(format) {
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const Pages::Place place = rows.place_in(pass);
      const uint8_t* bytes =
          static_cast<const uint8_t*>(tensor.data) + tensor.offset(place.page, place.token, rows.head);
      int size = tensor.size;
      scales_[pass] = 1;
      if (format != KeyFormat::kE4m3) {
        const MlaToken token = token_at(place);
        bytes = token.bytes;
        size = token.channels();
        if (place.page >= 0) scales_[pass] = token.scale(lesser(rows.thread & 7, size / kPanelColumns - 1));
      }
      size = place.page < 0 ? 0 : size - rows.column();
#pragma unroll
      for (int panel = kFirst; panel < kEnd; ++panel) {
        const auto* chunk = reinterpret_cast<const uint2*>(bytes + rows.column() + panel * kPanelColumns);
        bytes_[pass][panel - kFirst] = panel * kPanelColumns < size ? __ldcg(chunk) : uint2{};
      }
    }
  }

  template <ptx::Element kElement, class Tile>
  SPANATTN_DEVICE void store(Tile& tile) const {
    const int tail = format_ == KeyFormat::kMla656 ? 8 : format_ == KeyFormat::kMla584 ? 7 : -1;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      if (kFirst <= tail && tail < kEnd) {
        const Pages::Place place = rows_.place_in(pass);
        ptx::copy_chunk_if(place.page >= 0, rows_.address(tile, pass, tail), token_at(place).tail() + rows_.column());
      }
    }
#pragma unroll
    for (int panel = kFirst; panel < kEnd; ++panel) {
      if (panel >= 7 && panel == tail) continue;
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) {
        const float scale = __shfl_sync(kAllLanes, scales_[pass], lesser(panel, 7), 8);
        ptx::store_shared(rows_.address(tile, pass, panel), widened<kElement>(bytes_[pass][panel - kFirst], scale));
      }
    }
  }

 private:
  SPANATTN_DEVICE MlaToken token_at(Pages::Place place) const {
    return {tensor_, format_ == KeyFormat::kMla584, place};
  }

  const Rows& rows_;
  const TokenTensor& tensor_;
  KeyFormat format_;
  uint2 bytes_[Rows::kPasses][kEnd - kFirst];
  float scales_[Rows::kPasses];  // a thread has that of the panel with its number among the eight
};

// Some panels of K or V in any format. Calls `await_room()` before it writes to the tile.
template <ptx::Element kElement, int kFirst, int kEnd, class Rows, class Tile, class AwaitRoom>
SPANATTN_DEVICE void load_stored(const Rows& rows, Tile& tile, KeyFormat format, const TokenTensor& tensor,
                                 const TokenTensor& values, const AwaitRoom& await_room) {
  if (format == KeyFormat::kPlain) {
    await_room();
    rows.template copy_panels<kFirst, kEnd>(tile, tensor);
  } else if (format == KeyFormat::kSplit) {
    await_room();
    rows.template copy_joined<kFirst, kEnd>(tile, values, tensor);
  } else {
    const NarrowPanels<Rows, kFirst, kEnd> panels(rows, tensor, format);
    await_room();
    panels.template store<kElement>(tile);
  }
}

}  // namespace spanattn::cuda

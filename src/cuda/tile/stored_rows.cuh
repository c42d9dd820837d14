// Filling a wide tile from a cache of any format.
#pragma once

#include "core/stored_keys.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/tile/gathered_rows.cuh"

namespace spanattn::cuda {

// A tile is filled in two halves. The first has this many panels, and the second all the rest.
inline constexpr int kHalfPanels = 4;

// An 8-bit cache's rows, on their way through registers. In a round, a row's eight threads take two panels. Each
// register is loaded again as soon as it has been stored, so that memory's latency hides behind the widening.
template <ptx::Element kElement, class Rows>
class NarrowRows {
 public:
  SPANATTN_DEVICE NarrowRows(const Rows& rows, const TokenTensor& tensor, KeyFormat format)
      : tensor_(tensor), format_(format) {
    const bool has_exponents = format == KeyFormat::kMla584;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const Pages::Place place = rows.place_in(pass);
      bytes_[pass] = static_cast<const uint8_t*>(tensor.data) + tensor.offset(place.page, place.token, rows.head);
      scales_[pass] = 1;
      if (format != KeyFormat::kE4m3) {
        const MlaToken token(tensor, has_exponents, place);
        bytes_[pass] = token.bytes;
        if (place.page >= 0) scales_[pass] = token.scale(lesser(rows.thread & 7, has_exponents ? 6 : 7));
      }
      bytes_[pass] = place.page < 0 ? nullptr : bytes_[pass] + 2 * rows.column();
    }
#pragma unroll
    for (int n = 0; n < kHeld; ++n) fetch(n);
  }

  template <int kHalf, class Tile>
  SPANATTN_DEVICE void store(Tile& tile) {
    static_assert(Tile::kPanels == 2 * kRounds - 1);
    const Rows rows{.thread = thread()};
    const int tail = format_ == KeyFormat::kMla656 ? 8 : format_ == KeyFormat::kMla584 ? 7 : -1;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      if (kHalf == 0 || tail < 0) break;
      ptx::copy_chunk_if(bytes_[pass] != nullptr, rows.address(tile, pass, tail),
                         bytes_[pass] + MlaToken::tail_offset(tail == 7));
    }
    // The second panel's threads store their second chunk first, so that a row's eight fill different banks.
    const int second = rows.thread >> 2 & 1;
    const uint32_t first_chunk = rows.address(tile, 0, second, 2 * rows.thread + second);
#pragma unroll
    for (int round = 2 * kHalf; round < (kHalf == 0 ? 2 : kRounds); ++round) {
      if (round == kRounds - 1 && format_ == KeyFormat::kMla656) break;
      const int panel = 2 * round + second;
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) {
        uint4 own = held_[(round * Rows::kPasses + pass) % kHeld];
        const float scale = __shfl_sync(kAllLanes, scales_[pass], lesser(panel, 7), 8);
        if (given(round) <= 8) own.z = own.w = 0;
        if (second != 0) own = {own.z, own.w, own.x, own.y};
        const uint32_t offset = 2 * round * Tile::kPanelBytes + pass * Rows::kRowsAPass * Tile::kRowBytes;
        if (round < 3 || (panel != tail && panel != Tile::kPanels)) {
          ptx::store_shared(first_chunk + offset, widened(own.x, own.y, scale));
          ptx::store_shared((first_chunk ^ 16) + offset, widened(own.z, own.w, scale));
        }
        fetch(round * Rows::kPasses + pass + kHeld);
      }
    }
  }

 private:
  static constexpr int kRounds = 5;
  static constexpr int kHeld = 4;  // as many as there are registers for
  static constexpr int kRoundChannels = 2 * kPanelColumns;

  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh() % (8 * Rows::kRowsAPass); }

  // The channels from the thread's first of the round on.
  SPANATTN_DEVICE int given(int round) const {
    const int size = format_ == KeyFormat::kE4m3 ? tensor_.size : format_ == KeyFormat::kMla656 ? 512 : 448;
    return size - round * kRoundChannels - 16 * static_cast<int>(threadIdx.x & 7);
  }

  // The thread's n-th 16 bytes.
  SPANATTN_DEVICE void fetch(int n) {
    const int round = n / Rows::kPasses;
    const uint8_t* bytes = bytes_[n % Rows::kPasses];
    if (round >= kRounds) return;
    const auto* chunk = reinterpret_cast<const uint4*>(bytes + round * kRoundChannels);
    held_[n % kHeld] = bytes != nullptr && given(round) > 0 ? __ldcg(chunk) : uint4{};
  }

  SPANATTN_DEVICE static uint4 widened(uint32_t first, uint32_t second, float scale) {
    const auto pair = [&](uint32_t word, bool last) {
      constexpr auto kHalf = ptx::Element::kFloat16;
      const uint32_t halves = ptx::widen_e4m3(word, last);
      return ptx::pack<kElement>(ptx::unpack<kHalf>(halves, false) * scale, ptx::unpack<kHalf>(halves, true) * scale);
    };
    return {pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
  }

  const TokenTensor& tensor_;
  KeyFormat format_;
  const uint8_t* bytes_[Rows::kPasses];
  float scales_[Rows::kPasses];  // a thread has that of the panel with its number among the eight
  uint4 held_[kHeld];
};

// K or V. Calls `await_room(half)` before it writes to a half of the tile, and `signal(half)` after. All that needs no
// room comes first.
template <ptx::Element kElement, class Rows, class Tile, class AwaitRoom, class Signal>
SPANATTN_DEVICE void load_stored(const Rows& rows, Tile& tile, KeyFormat format, const TokenTensor& tensor,
                                 const TokenTensor& values, const AwaitRoom& await_room, const Signal& signal) {
  const auto in_halves = [&](const auto& first, const auto& second) {
    await_room(0);
    first();
    signal(0);
    await_room(1);
    second();
    signal(1);
  };
  if (format == KeyFormat::kPlain) {
    const auto from = rows.vectors(tensor);
    in_halves([&] { rows.template copy_panels<0, kHalfPanels>(tile, tensor.size, from); },
              [&] { rows.template copy_panels<kHalfPanels, Tile::kPanels>(tile, tensor.size, from); });
  } else if (format == KeyFormat::kSplit) {
    in_halves([&] { rows.template copy_joined<0, kHalfPanels>(tile, values, tensor); },
              [&] { rows.template copy_joined<kHalfPanels, Tile::kPanels>(tile, values, tensor); });
  } else {
    NarrowRows<kElement, Rows> from(rows, tensor, format);
    in_halves([&] { from.template store<0>(tile); }, [&] { from.template store<1>(tile); });
  }
}

}  // namespace spanattn::cuda

// Filling a wide tile from a cache of any format.
#pragma once

#include "core/stored_keys.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/tile/gathered_rows.cuh"

namespace spanattn::cuda {

// A tile is filled in two halves. The first has this many panels, and the second all the rest.
inline constexpr int kHalfPanels = 4;

// An 8-bit cache's rows. In a round, a row's eight threads take two panels. Each copies 16 bytes to where the first of
// their two chunks belongs, so that all are in flight together, and later widens them there.
template <ptx::Element kElement, class Rows, class Tile>
class NarrowRows {
 public:
  SPANATTN_DEVICE NarrowRows(const Rows& rows, Tile& tile, const TokenTensor& tensor, KeyFormat format)
      : rows_(rows), tile_(tile), size_(tensor.size), format_(format) {
    const bool has_exponents = format == KeyFormat::kMla584;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const Pages::Place place = rows.place_in(pass);
      bytes_[pass] = static_cast<const uint8_t*>(tensor.data) + tensor.offset(place.page, place.token, rows.head);
      scales_[pass] = 1;
      if (format != KeyFormat::kE4m3) {
        const MlaToken token(tensor, has_exponents, place);
        bytes_[pass] = token.bytes;
        size_ = token.channels();
        if (place.page >= 0) scales_[pass] = token.scale(lesser(rows.thread & 7, has_exponents ? 6 : 7));
      }
      bytes_[pass] = place.page < 0 ? nullptr : bytes_[pass] + 2 * rows.column();
    }
  }

  template <int kHalf>
  SPANATTN_DEVICE void copy() const {
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const int size = bytes_[pass] == nullptr ? 0 : size_ - 2 * rows_.column();
#pragma unroll
      for (int round = 2 * kHalf; round < 2 + 3 * kHalf; ++round) {
        const int channel = 2 * round * kPanelColumns;
        if (is_own(round))
          ptx::copy_chunk(first_chunk() + offset(round, pass), bytes_[pass] + channel,
                          greater(0, lesser(size - channel, 16)));
      }
      if (kHalf == 1 && tail() >= 0) {
        ptx::copy_chunk_if(bytes_[pass] != nullptr, rows_.address(tile_, pass, tail()),
                           bytes_[pass] + MlaToken::tail_offset(format_ == KeyFormat::kMla584));
      }
    }
    ptx::commit_copies();
  }

  template <int kHalf>
  SPANATTN_DEVICE void widen() const {
    ptx::await_copies<1 - kHalf>();
#pragma unroll 1
    for (int round = 2 * kHalf; round < (kHalf == 0 ? 2 : format_ == KeyFormat::kMla656 ? 4 : 5); ++round) {
      uint4 own[Rows::kPasses];
      float scales[Rows::kPasses];
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass)
        scales[pass] = __shfl_sync(kAllLanes, scales_[pass], lesser(2 * round + second(), 7), 8);
      if (!is_own(round)) continue;
      const uint32_t first = first_chunk() + offset(round, 0);
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) own[pass] = ptx::load_shared(first + offset(0, pass));
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) {
        const uint4 four = second() == 0 ? own[pass] : uint4{own[pass].z, own[pass].w, own[pass].x, own[pass].y};
        ptx::store_shared(first + offset(0, pass), widened(four.x, four.y, scales[pass]));
        ptx::store_shared((first ^ 16) + offset(0, pass), widened(four.z, four.w, scales[pass]));
      }
    }
  }

 private:
  static_assert(Tile::kPanels == 2 * kHalfPanels + 1);

  // The panel that holds bfloat16, if any.
  SPANATTN_DEVICE int tail() const {
    return format_ == KeyFormat::kMla656 ? 8 : format_ == KeyFormat::kMla584 ? 7 : -1;
  }
  SPANATTN_DEVICE int second() const { return rows_.thread >> 2 & 1; }

  SPANATTN_DEVICE bool is_own(int round) const {
    return round < 3 || (2 * round + second() != tail() && 2 * round + second() < Tile::kPanels);
  }

  // The second panel's threads begin with their second chunk, so that a row's eight fill different banks.
  SPANATTN_DEVICE uint32_t first_chunk() const {
    return rows_.address(tile_, 0, second(), 2 * rows_.thread + second());
  }

  SPANATTN_DEVICE static uint32_t offset(int round, int pass) {
    return 2 * round * Tile::kPanelBytes + pass * Rows::kRowsAPass * Tile::kRowBytes;
  }

  SPANATTN_DEVICE static uint4 widened(uint32_t first, uint32_t second, float scale) {
    const auto pair = [&](uint32_t word, bool last) {
      constexpr auto kHalf = ptx::Element::kFloat16;
      const uint32_t halves = ptx::widen_e4m3(word, last);
      return ptx::pack<kElement>(ptx::unpack<kHalf>(halves, false) * scale, ptx::unpack<kHalf>(halves, true) * scale);
    };
    return {pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
  }

  const Rows& rows_;
  Tile& tile_;
  int size_;
  KeyFormat format_;
  const uint8_t* bytes_[Rows::kPasses];
  float scales_[Rows::kPasses];  // a thread has that of the panel with its number among the eight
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
    const NarrowRows<kElement, Rows, Tile> from(rows, tile, tensor, format);
    await_room(0);
    from.template copy<0>();
    await_room(1);
    from.template copy<1>();
    from.template widen<0>();
    signal(0);
    from.template widen<1>();
    signal(1);
  }
}

}  // namespace spanattn::cuda

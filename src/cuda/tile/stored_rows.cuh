// Filling a wide tile from a cache of any format.
#pragma once

#include "cuda/tile/narrow_tile.cuh"

namespace spanattn::cuda {

// Copies an 8-bit cache's rows into a NarrowTile.
template <class Rows, class Tile>
class NarrowRows {
 public:
  SPANATTN_DEVICE NarrowRows(const Rows& rows, Tile& tile, const TokenTensor& tensor, KeyFormat format)
      : rows_(rows), tile_(tile), narrow_(tile, rows.thread), size_(tensor.size), format_(format) {
    const auto* bytes = rows.template own_vector<uint8_t>(tensor);
    if (format != KeyFormat::kE4m3) {
      const MlaToken token(tensor, format == KeyFormat::kMla584, rows.place);
      bytes = rows.place.page < 0 ? nullptr : token.bytes;
      own_scales_ = token.scales;
      size_ = token.channels();
    }
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) bytes_[pass] = Rows::of_pass(bytes, pass);
  }

  SPANATTN_DEVICE void copy(int half) const {
    if (format_ == KeyFormat::kE4m3) return copy_plain(half);
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const bool is_used = bytes_[pass] != nullptr;
      const uint8_t* from = bytes_[pass] + first_byte(half);
      const uint32_t to = narrow_.bytes_address(pass, half * kHalfPanels);
      ptx::copy_chunk_if(is_used, to, from);
      ptx::copy_chunk_if(is_used && first_byte(half) + kPairBytes < size_, to + 2 * Tile::kPanelBytes,
                         from + kPairBytes);
    }
    const bool has_exponents = format_ == KeyFormat::kMla584;
    if ((rows_.thread & 7) < Rows::kPasses) {
      ptx::copy_half_chunk_if(rows_.place.page >= 0, narrow_.scales_address(half, Rows::own_row(rows_.thread)),
                              own_scales_ + (has_exponents ? 0 : 8 * half));
    }
    if (half == 0) return;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      ptx::copy_chunk_if(bytes_[pass] != nullptr, rows_.address(tile_, pass, narrow_panels(format_)),
                         bytes_[pass] + (first_byte(0) + MlaToken::tail_offset(has_exponents)));
      if (has_exponents) ptx::store_shared(rows_.address(tile_, pass, Tile::kPanels - 1), uint4{});
    }
  }

 private:
  static constexpr int kPairBytes = 2 * kPanelColumns;

  SPANATTN_DEVICE int first_byte(int half) const { return half * kHalfPanels * kPanelColumns + 2 * rows_.column(); }

  // A row may end in the middle of a thread's 16 bytes.
  SPANATTN_DEVICE void copy_plain(int half) const {
#pragma unroll 1
    for (int pair = 0; pair < 2 + half; ++pair) {
      const int byte = first_byte(half) + pair * kPairBytes;
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) {
        const uint32_t to = narrow_.bytes_address(pass, half * kHalfPanels + 2 * pair);
        if (size_ % 16 == 0) {
          ptx::copy_chunk_if(bytes_[pass] != nullptr && byte < size_, to, bytes_[pass] + byte);
        } else {
          ptx::copy_chunk(to, bytes_[pass] + byte, bytes_[pass] == nullptr ? 0 : clamp_to(size_ - byte, 0, 16));
        }
      }
    }
  }

  const Rows& rows_;
  Tile& tile_;
  NarrowTile<Rows, Tile> narrow_;
  int size_;
  KeyFormat format_;
  const uint8_t* bytes_[Rows::kPasses];
  const uint8_t* own_scales_ = nullptr;
};

// These load K or V: the first from 16 bits, and the second from any format. They call `await_room(half)` before they
// write to a half of the tile, and `signal(half)` after. All that needs no room comes first.
template <class Rows, class Tile, class AwaitRoom, class Signal>
SPANATTN_DEVICE void load_wide(const Rows& rows, Tile& tile, KeyFormat format, const TokenTensor& tensor,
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
  } else {
    in_halves([&] { rows.template copy_joined<0, kHalfPanels>(tile, values, tensor); },
              [&] { rows.template copy_joined<kHalfPanels, Tile::kPanels>(tile, values, tensor); });
  }
}

template <ptx::Element kElement, class Rows, class Tile, class AwaitRoom, class Signal>
SPANATTN_DEVICE void load_stored(const Rows& rows, Tile& tile, KeyFormat format, const TokenTensor& tensor,
                                 const TokenTensor& values, const AwaitRoom& await_room, const Signal& signal) {
  if (!has_bytes(format)) return load_wide(rows, tile, format, tensor, values, await_room, signal);
  const NarrowRows<Rows, Tile> from(rows, tile, tensor, format);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    await_room(half);
    from.copy(half);
    ptx::commit_copies();
  }
  ptx::await_copies<1>();
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    if (half == 1) ptx::await_copies<0>();
    __syncwarp();
    NarrowTile<Rows, Tile>(tile, rows.thread).template widen<kElement>(format, half);
    signal(half);
  }
}

}  // namespace spanattn::cuda

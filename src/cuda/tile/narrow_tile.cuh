// A wide tile whose rows arrive as an 8-bit cache has them, and are widened in place.
#pragma once

#include "core/stored_keys.hpp"
#include "cuda/ptx/bytes.cuh"
#include "cuda/tile/gathered_rows.cuh"

namespace spanattn::cuda {

// A tile is filled in two halves. The first has this many panels, and the second all the rest.
inline constexpr int kHalfPanels = 4;

// The panels after these hold bfloat16 or zeros as soon as they land.
SPANATTN_HD constexpr int narrow_panels(KeyFormat format) {
  return format == KeyFormat::kMla656 ? 8 : format == KeyFormat::kMla584 ? 7 : 9;
}

// A row's bytes for two panels land side by side in the first of them, because cp.async asks L2 twice for bytes that it
// scatters. Odd rows swap the two panels' bytes, so that two rows are read from different banks.
template <class Rows, class Tile>
class NarrowTile {
 public:
  SPANATTN_DEVICE NarrowTile(Tile& tile, int thread) : rows_{.thread = thread}, tile_(tile) {}

  // Of the thread's 16 bytes for an even panel and the next.
  SPANATTN_DEVICE uint32_t bytes_address(int pass, int panel) const {
    return tile_.address(panel, pass * Rows::kRowsAPass + row()) + ((rows_.thread ^ 4 * row()) & 7) * 16;
  }

  // Of eight bytes, in a panel in which nothing else lands.
  SPANATTN_DEVICE uint32_t scales_address(int half, int row) const {
    return tile_.address(half * kHalfPanels + 1, row) + row % 8 * 16;
  }

  // By whole warps, once their rows have landed.
  template <ptx::Element kElement>
  SPANATTN_DEVICE void widen(KeyFormat format, int half) const {
    if constexpr (kElement == ptx::Element::kBfloat16) {
      if (format == KeyFormat::kMla656) return widen_as<kElement, KeyFormat::kMla656>(half);
      if (format == KeyFormat::kMla584) return widen_as<kElement, KeyFormat::kMla584>(half);
    }
    widen_as<kElement, KeyFormat::kE4m3>(half);
  }

 private:
  static constexpr int kPassBytes = Rows::kRowsAPass * Tile::kRowBytes;
  static_assert(Tile::kPanels == narrow_panels(KeyFormat::kE4m3));

  template <int kPanels>
  struct Landed {
    uint2 bytes[kPanels];
    uint2 scales;
  };

  SPANATTN_DEVICE int row() const { return rows_.thread >> 3; }

  template <ptx::Element kElement, KeyFormat kFormat>
  SPANATTN_DEVICE void widen_as(int half) const {
    constexpr int kLaterPanels = narrow_panels(kFormat) - kHalfPanels;
    if (half == 0 || kLaterPanels == kHalfPanels) return widen_panels<kElement, kFormat, kHalfPanels>(half);
    widen_panels<kElement, kFormat, kLaterPanels>(1);
  }

  template <ptx::Element kElement, KeyFormat kFormat, int kPanels>
  SPANATTN_DEVICE void widen_panels(int half) const {
    const uint32_t to = rows_.address(tile_, 0, half * kHalfPanels);
    Landed<kPanels> next = read<kFormat, kPanels>(half, 0);
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const Landed<kPanels> own = next;
      if (pass + 1 < Rows::kPasses) next = read<kFormat, kPanels>(half, pass + 1);
      __syncwarp();  // the stores overwrite the neighbours' bytes
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const float scale = scale_of<kFormat>(own.scales, half, panel);
        ptx::store_shared(to + pass * kPassBytes + panel * Tile::kPanelBytes,
                          widened<kElement>(own.bytes[panel], scale));
      }
    }
  }

  template <KeyFormat kFormat, int kPanels>
  SPANATTN_DEVICE Landed<kPanels> read(int half, int pass) const {
    const uint32_t even = tile_.address(half * kHalfPanels, row()) + (rows_.thread & 15) * 8 + pass * kPassBytes;
    Landed<kPanels> landed{};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      landed.bytes[panel] = ptx::load_half_chunk((even ^ panel % 2 * 64) + panel / 2 * 2 * Tile::kPanelBytes);
    if (kFormat != KeyFormat::kE4m3)
      landed.scales = ptx::load_half_chunk(scales_address(half, row()) + pass * kPassBytes);
    return landed;
  }

  // `panel` counts from the half's first.
  template <KeyFormat kFormat>
  SPANATTN_DEVICE static float scale_of(uint2 scales, int half, int panel) {
    if (kFormat == KeyFormat::kE4m3) return 1;
    if (kFormat == KeyFormat::kMla656) return __uint_as_float(panel < 2 ? scales.x : scales.y);
    return MlaToken::power_of_two((half == 0 ? scales.x : scales.y) >> 8 * panel & 0xFF);
  }

  template <ptx::Element kElement>
  SPANATTN_DEVICE static uint4 widened(uint2 bytes, float scale) {
    const auto pair = [&](uint32_t word, bool last) {
      constexpr auto kHalf = ptx::Element::kFloat16;
      const uint32_t halves = ptx::widen_e4m3(word, last);
      if (kElement == kHalf) return halves;  // only bfloat16 comes with scales
      return ptx::pack<kElement>(ptx::unpack<kHalf>(halves, false) * scale, ptx::unpack<kHalf>(halves, true) * scale);
    };
    return {pair(bytes.x, false), pair(bytes.x, true), pair(bytes.y, false), pair(bytes.y, true)};
  }

  Rows rows_;
  Tile& tile_;
};

}  // namespace spanattn::cuda

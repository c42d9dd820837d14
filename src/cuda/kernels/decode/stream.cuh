// A job's K and V on their way through shared memory.
#pragma once

#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/row_tiles.cuh"
#include "cuda/tile/gathered_rows.cuh"
#include "cuda/tile/mma_tiles.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const DecodeConfig& kConfig>
struct DecodeTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kWarps = plan::Decoding::kRows / kWarpRows;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr bool kHasBytes = kConfig.keys == DecodeConfig::Keys::kE4m3;
  static constexpr bool kHasScales = kHasBytes;
  static constexpr bool kHasAlibi = kConfig.keys == DecodeConfig::Keys::kInOrder;
  static constexpr bool kWalksShares = kConfig.keys != DecodeConfig::Keys::kListed;
  static constexpr bool kWalksRows = kConfig.row().can_cut_evenly;
  static constexpr bool kWalksTickets = kHasBytes;
  static constexpr bool kHasPatterns = kConfig.row().features.has(Feature::kPattern);
  static constexpr bool kWalksLists = kConfig.keys != DecodeConfig::Keys::kInOrder;

  using Rows = cuda::GatheredRows<kThreads, kTileKeys>;

  // The widest head has no registers for what would be worked out once.
  SPANATTN_DEVICE static int thread() {
    return kConfig.value_size > 128 ? ptx::thread_afresh() : static_cast<int>(threadIdx.x);
  }

  SPANATTN_DEVICE static int lane() { return thread() & (cuda::kWarpSize - 1); }

  SPANATTN_DEVICE static Rows rows_of(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile) {
    const int key = cuda::key_in<DecodeTraits>(params, job, tile, Rows::own_row(thread()));
    return {cuda::place_of(params, job, key), job.key_head, thread()};
  }
};

template <class T, class Tile>
SPANATTN_DEVICE TilePart<Tile> part_of(const Tile& tile, int first_row) {
  return {tile, first_row, 0, T::lane()};
}

// It is used by the whole block. Each tile's copies are one group.
template <class T, class Tiles>
struct KeyStream {
  union Stage {
    Tiles tiles;
    SwizzledTile<plan::Decoding::kRows, T::kHeadSize> q;  // on its way to registers
  };
  static constexpr int kAhead = 96 * 1024 / sizeof(Stage) - 1;

  SPANATTN_DEVICE auto& queries() { return stages[kAhead].q; }
  SPANATTN_DEVICE Tiles& tiles(int n) { return stages[n % (kAhead + 1)].tiles; }

  Stage stages[kAhead + 1];
};

// A tile of 16-bit keys and values, and a warp's products with 16 of them.
template <class T>
struct HalfTiles {
  static constexpr Element kElement = T::kElement;

  SPANATTN_DEVICE void load(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile) {
    if (T::kWalksLists || params.pages) {
      const auto rows = T::rows_of(params, job, tile);
      rows.copy(k, params.k);
      return rows.copy(v, params.v);
    }
    const Interval rows{0, lesser(job.entries.end - tile.first, +T::kTileKeys)};
    const auto rows_of = [&](const TokenTensor& tensor) {
      return TileRows{tensor, tensor.offset(job.item.sequence.batch, 0, job.key_head), tile.first, rows};
    };
    start_load<T::kThreads>(k, rows_of(params.k), T::thread());
    start_load<T::kThreads>(v, rows_of(params.v), T::thread());
  }

  template <class Tile>
  SPANATTN_DEVICE static void read_queries(const Tile& tile, int first_row, cuda::Operand<T::kHeadSize>& to) {
    const auto queries = part_of<T>(tile, first_row).left();
    unrolled<T::kHeadSize / 16>([&](int deep) { queries(to.steps[deep], 0, deep); });
  }

  SPANATTN_DEVICE void add_scores(Accumulator<16> (&scores)[1], const cuda::Operand<T::kHeadSize> (&q)[1],
                                  int first) const {
    multiply<kElement, T::kHeadSize>(scores, left_of(q), part_of<T>(k, first).right_transposed());
  }

  SPANATTN_DEVICE void add_values(Accumulator<T::kValueSize> (&out)[1], const cuda::Operand<16> (&weights)[1],
                                  int first) const {
    multiply<kElement, 16>(out, left_of(weights), part_of<T>(v, first).right());
  }

  SPANATTN_DEVICE static void store_row(const Accumulator<T::kValueSize>& out, int own, float* to) {
    out.store_row(own, T::lane(), reinterpret_cast<float2*>(to), T::kValueSize, make_float2);
  }

  SwizzledTile<T::kTileKeys, T::kHeadSize> k;
  SwizzledTile<T::kTileKeys, T::kValueSize> v;
};

}  // namespace spanattn::sm80

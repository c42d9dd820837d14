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
  static constexpr bool kWalksTickets = kHasBytes;
  static constexpr bool kWalksLists = kConfig.keys != DecodeConfig::Keys::kInOrder;

  using Rows = cuda::GatheredRows<kThreads, kTileKeys>;

  // The widest head has no registers for what would be worked out once.
  SPANATTN_DEVICE static int thread() {
    return kConfig.value_size > 128 ? ptx::thread_afresh() : static_cast<int>(threadIdx.x);
  }

  SPANATTN_DEVICE static Rows rows_of(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile) {
    const int key = cuda::key_in<DecodeTraits>(params, job, tile, Rows::own_row(thread()));
    return {cuda::place_of(params, job, key), job.key_head, thread()};
  }
};

template <class T>
union KeyStage {
  struct {
    SwizzledTile<T::kTileKeys, T::kHeadSize> k;
    SwizzledTile<T::kTileKeys, T::kValueSize> v;
  };
  SwizzledTile<plan::Decoding::kRows, T::kHeadSize> q;  // on its way to registers
};

// Both streams are used by the whole block. Each tile's copies are one group, and `load(n)` is for a tile that exists.
template <class T>
struct HalfStream {
  static constexpr int kAhead = 2;

  SPANATTN_DEVICE auto& queries() { return stages[kAhead].q; }

  SPANATTN_DEVICE void load(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile, int n) {
    KeyStage<T>& stage = stages[n % (kAhead + 1)];
    if (T::kWalksLists || params.pages) {
      const auto rows = T::rows_of(params, job, tile);
      rows.copy(stage.k, params.k);
      return rows.copy(stage.v, params.v);
    }
    const Interval rows{0, lesser(job.entries.end - tile.first, +T::kTileKeys)};
    const auto rows_of = [&](const TokenTensor& tensor) {
      return TileRows{tensor, tensor.offset(job.item.sequence.batch, 0, job.key_head), tile.first, rows};
    };
    start_load<T::kThreads>(stage.k, rows_of(params.k), T::thread());
    start_load<T::kThreads>(stage.v, rows_of(params.v), T::thread());
  }

  // Calls `load_another()` as soon as there is room.
  template <class Load>
  SPANATTN_DEVICE const KeyStage<T>& await(int n, const Load& load_another) {
    ptx::await_copies<kAhead - 1>();
    __syncthreads();
    load_another();
    return stages[n % (kAhead + 1)];
  }

  KeyStage<T> stages[kAhead + 1];
};

// Each thread widens the very bytes that it copied, so those need no barrier.
template <class T>
struct ByteStream {
  static constexpr int kAhead = 4;

  SPANATTN_DEVICE auto& queries() { return stage.q; }

  SPANATTN_DEVICE void load(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile, int n) {
    const Rows rows = T::rows_of(params, job, tile);
    const uint8_t* own_key = rows.template own_vector<uint8_t>(params.k);
    const uint8_t* own_value = rows.template own_vector<uint8_t>(params.v);
    unrolled<Rows::kPasses>([&](int pass) {
      const uint8_t* key = Rows::of_pass(own_key, pass);
      const uint8_t* value = Rows::of_pass(own_value, pass);
      unrolled<kRounds>([&](int round) {
        const auto [is_key, channel] = place_of(round);
        const int size = key == nullptr ? 0 : is_key ? params.k.size : params.v.size;
        ptx::copy_chunk(ptx::shared_address(&bytes[n % kAhead][pass][round][T::thread()]),
                        (is_key ? key : value) + channel, greater(0, lesser(size - channel, kChunk)));
      });
    });
  }

  template <class Load>
  SPANATTN_DEVICE const KeyStage<T>& await(int n, const Load& load_another) {
    ptx::await_copies<kAhead - 1>();
    __syncthreads();
    const Rows rows{.thread = T::thread()};
    // Half the threads store their second chunk first, so that a row's eight fill different banks.
    const int swaps = T::thread() >> 2 & 1;
    unrolled<Rows::kPasses * kRounds>([&](int index) {
      const uint4 own = bytes[n % kAhead][index / kRounds][index % kRounds][T::thread()];
      const auto [is_key, channel] = place_of(index % kRounds);
      unrolled<2>([&, is_key = is_key, channel = channel](int turn) {
        const int half = turn ^ swaps;
        const uint32_t to = rows.address(stage.k, index / kRounds, channel / cuda::kPanelColumns, channel / 8 + half);
        ptx::store_shared(to + (is_key ? 0 : sizeof(stage.k)),
                          cuda::widened<T::kElement>(half == 0 ? uint2{own.x, own.y} : uint2{own.z, own.w}));
      });
    });
    load_another();
    __syncthreads();
    return stage;
  }

 private:
  using Rows = typename T::Rows;
  static constexpr int kChunk = 16;
  static constexpr int kRounds = (T::kHeadSize + T::kValueSize) / (8 * kChunk);  // of a row's eight threads
  static_assert(T::kHeadSize == T::kValueSize);

  struct Place {
    bool is_key;
    int channel;
  };

  SPANATTN_DEVICE static Place place_of(int round) {
    const int byte = (8 * round + (T::thread() & 7)) * kChunk;
    return {T::kHeadSize < 8 * kChunk ? byte < T::kHeadSize : round < kRounds / 2, byte % T::kHeadSize};
  }

  KeyStage<T> stage;
  uint4 bytes[kAhead][Rows::kPasses][kRounds][T::kThreads];
};

}  // namespace spanattn::sm80

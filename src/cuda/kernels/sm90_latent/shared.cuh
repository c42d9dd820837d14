// The kernel's shared memory, and who signals and awaits each barrier in it.
#pragma once

#include "cuda/kernels/sm90_latent/params.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/channel.cuh"
#include "cuda/pipeline/row_tiles.cuh"
#include "cuda/tile/stored_rows.cuh"
#include "cuda/tile/wgmma_tiles.cuh"

namespace spanattn::sm90 {

template <spanattn_dtype kDtype, const LatentConfig& kConfig>
struct LatentTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = LatentConfig::kTileKeys;
  static constexpr bool kSharesValues = kConfig.takes_values_from_keys;
  static constexpr bool kHasBytes = kConfig.has_bytes;
  static constexpr bool kWalksShares = true, kWalksTickets = true, kWalksLists = true;
  static constexpr bool kWalksRows = false, kHasScales = true, kHasPatterns = true;

  // Two tiles in turn, or else K and V.
  SPANATTN_DEVICE static constexpr int key_buffer(int owner) { return kSharesValues ? owner : 0; }
  SPANATTN_DEVICE static constexpr int value_buffer(int owner) { return kSharesValues ? owner : 1; }
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = kGroupThreads / cuda::kWarpSize;
// A buffer is loaded and emptied in two halves, which are the two consumers' columns of V.
using cuda::kHalfPanels;
static_assert(2 * kHalfPanels * kPanelColumns == cuda::kLatentValueSize);

// A job's tiles belong to the two consumers in turn, and the owner computes the tile's probabilities.
template <class T>
struct LatentShared {
  using Tile = SharedTile<LatentConfig::kTileKeys, T::kHeadSize>;
  using Rows = cuda::GatheredRows<kGroupThreads, T::kTileKeys>;

  SharedTile<LatentConfig::kRows, T::kHeadSize> q;
  Tile buffers[2];

  // From each thread of the owner to the same thread of the other consumer. Their warps meet at named barriers.
  uint4 probabilities[T::kTileKeys / 16][kGroupThreads];
  float4 references[kGroupThreads / 4];

  uint32_t visible[2][2][kGroupThreads];  // both rows' CellBits, by owner and phase; written before the tile is filled
  cuda::RowJob job[2];
  cuda::JobFinder<T> finder;

  Channel<2> jobs;       // filled by the producers' first warp, and emptied by all warps
  Channel<1> q_channel;  // counts the jobs that have tiles; filled by the producers, and emptied by both consumers
  // The producers fill these. Each consumer waits for every phase of those that it uses, so K's are by owner.
  ptx::Barrier keys_filled[2][2];
  ptx::Barrier values_filled[2];
  ptx::Barrier emptied[2][2];  // by buffer and half; its last reader signals it

  SPANATTN_DEVICE void init() {
    jobs.init(3 * kGroupWarps);
    q_channel.init(2 * kGroupWarps, kGroupWarps);
    for (int half = 0; half < 2; ++half) {
      values_filled[half].init(kGroupWarps);
      for (int n = 0; n < 2; ++n) {
        keys_filled[n][half].init(kGroupWarps);
        emptied[n][half].init(kGroupWarps);
      }
    }
  }
};

// The parities of some barriers' current phases.
class Phases {
 public:
  SPANATTN_DEVICE uint32_t of(int n) const { return bits_ >> n & 1; }
  SPANATTN_DEVICE void advance(int n) { bits_ ^= 1U << n; }

 private:
  uint32_t bits_ = 0;
};

}  // namespace spanattn::sm90

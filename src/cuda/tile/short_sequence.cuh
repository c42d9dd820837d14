// A sequence so short that one warp holds all its keys, and takes its queries 16 at a time.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/tile/mma_tiles.cuh"

namespace spanattn::sm80 {

// Of the grid.
SPANATTN_DEVICE int own_warp() {
  return WarpTeam::uniform(static_cast<int>(blockIdx.x * cuda::kShortWarps + threadIdx.x / cuda::kWarpSize));
}

template <class Tile>
SPANATTN_DEVICE TilePart<Tile> whole(const Tile& tile, int first_column = 0) {
  return {tile, 0, first_column / 16, ptx::lane_afresh()};
}

// Every method is by a whole warp. Queries that see no key, and keys that no query sees, may hold anything, so they are
// loaded as zeros.
struct ShortSequence {
  static constexpr int kKeys = plan::kShortTokens;  // of the tile, which ends with the sequence's last

  int batch;
  plan::Region region;

  template <int kColumns>
  SPANATTN_DEVICE void load_keys(SwizzledTile<kKeys, kColumns>& tile, const TokenTensor& from, int head) const {
    load(tile, rows_of(from, head, region.keys.end - kKeys, region.touched_keys(region.queries)));
  }

  template <int kColumns>
  SPANATTN_DEVICE void load_queries(SwizzledTile<kWarpRows, kColumns>& tile, const TokenTensor& from, int head,
                                    Interval queries) const {
    load(tile, rows_of(from, head, queries.begin, region.transposed().touched_keys(region.keys) & queries));
  }

  SPANATTN_DEVICE plan::CellBits visible(Interval queries) const {
    const plan::TileVisit visit =
        plan::visit_of({.region = region}, queries, kKeys, region.keys.begin, plan::TileVisit::kTestBand, {});
    return plan::band_cells(visit, 0, ptx::lane_afresh()) &
           plan::CellBits::of_rows({0, queries.size()}, ptx::lane_afresh());
  }

  // Through a tile that the warp is done with. The fragment's first row is token `origin`.
  template <Element kElement, int kColumns>
  SPANATTN_DEVICE void store(const Accumulator<kColumns>& fragment, SwizzledTile<kWarpRows, kColumns>& tile,
                             const TokenTensor& to, int head, int origin, Interval tokens) const {
    __syncwarp();
    whole(tile).template store<kElement, kColumns / 16>(0, fragment);
    store(tile, to, head, origin, tokens);
  }

  template <int kColumns>
  SPANATTN_DEVICE void store(const SwizzledTile<kWarpRows, kColumns>& tile, const TokenTensor& to, int head, int origin,
                             Interval tokens) const {
    __syncwarp();
    store_rows<cuda::kWarpSize>(tile, rows_of(to, head, origin, tokens), ptx::lane_afresh());
    __syncwarp();
  }

 private:
  SPANATTN_DEVICE TileRows rows_of(const TokenTensor& tensor, int head, int origin, Interval tokens) const {
    const Interval rows = tokens.empty() ? Interval{} : Interval{tokens.begin - origin, tokens.end - origin};
    return {tensor, tensor.offset(ptx::afresh(batch), 0, head), origin, rows};
  }

  template <class Tile>
  SPANATTN_DEVICE static void load(Tile& tile, const TileRows& from) {
    start_load<cuda::kWarpSize>(tile, from, ptx::lane_afresh());
  }
};

}  // namespace spanattn::sm80

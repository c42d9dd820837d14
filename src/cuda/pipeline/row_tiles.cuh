// A RowJob's tiles: which they are, where their keys lie, and which of their cells are visible.
#pragma once

#include "cuda/pipeline/row_jobs.cuh"

namespace spanattn::cuda {

struct RowTile {
  int first;       // entry
  int strip = -1;  // of the plan, if the pattern must be tested
};

template <class T>
class TileCursor {
 public:
  // Ask for each of the job's tiles in turn.
  SPANATTN_DEVICE RowTile tile(const RowJob& job, int n) {
    const plan::WorkItem& item = job.item;
    if (!T::kWalksTickets) return {job.origin + n * T::kTileKeys};
    if (!T::kHasPatterns || item.strips == nullptr) return {job.origin + (item.tiles.begin + n) * T::kTileKeys};
    next_ = greater(next_, item.tiles.begin);
    for (;;) {
      const plan::Strip& strip = item.strips[strip_];
      const int word = greater(next_ / plan::kTilesPerWord, strip.words.begin);
      if (word >= strip.words.end) {
        ++strip_;
        continue;
      }
      const uint32_t bits = strip.visit & plan::bits_in_word({next_, item.tiles.end}, word);
      next_ = word * plan::kTilesPerWord + (bits == 0 ? plan::kTilesPerWord : lowest_bit(bits) + 1);
      if (bits != 0)
        return {job.origin + (next_ - 1) * T::kTileKeys, (strip.partial >> lowest_bit(bits) & 1) != 0 ? strip_ : -1};
    }
  }

 private:
  int next_ = 0;
  int strip_ = 0;
};

// Of a tile's column, or Listing::kUnused.
template <class T>
SPANATTN_DEVICE int key_in(const MixedParams& params, const RowJob& job, RowTile tile, int column) {
  if (column < job.entries.begin - tile.first || column >= job.entries.end - tile.first) return Listing::kUnused;
  return walks_lists<T>(params) ? params.listing.key_at(job.list, tile.first + column, job.common)
                                : tile.first + column;
}

// Without pages, the page is the batch row. It is negative for an unused key.
SPANATTN_DEVICE Pages::Place place_of(const MixedParams& params, const RowJob& job, int key) {
  if (key == Listing::kUnused) return {-1, 0};
  if (!params.pages) return {job.item.sequence.batch, key};
  return params.pages.place(job.item.sequence.index, job.zero_slot + key);
}

// These are by a whole warp, for the 16 rows from `first_row`. The first is for keys that are not listed.
template <class T>
SPANATTN_DEVICE plan::CellBits cells_in_order(const MixedParams& params, const RowJob& job, RowTile tile,
                                              int first_row) {
  if (tile.strip < 0 && job.common.begin <= tile.first && job.common.end - tile.first >= T::kTileKeys)
    return plan::CellBits::all();

  const int lane = ptx::lane_afresh();
  const plan::WorkItem& item = job.item;
  plan::TileVisit visit{.columns = {0, lesser(job.entries.end - tile.first, +T::kTileKeys)}, .first_key = tile.first};
  const auto query_at = [&](int row) { return job.query_of(first_row + row); };
  const auto in_band = [&](int query) {
    const plan::Interval seen = item.region.touched_keys({query, query + 1});
    return plan::column_bits({seen.begin - tile.first, seen.end - tile.first}, visit, lane);
  };
  const plan::CellBits bits{{in_band(query_at(lane / 4)), in_band(query_at(lane / 4 + 8))}};
  if (!T::kHasPatterns || tile.strip < 0) return bits;
  visit.spans = item.strips[tile.strip].spans;
  WarpTeam warp;
  return bits & plan::PatternCells(item, visit, query_at, lane)
                    .visible</*kIsFrugal=*/true>(params.schedule.plan, params.schedule.pattern, warp);
}

template <class T>
SPANATTN_DEVICE plan::CellBits visible_cells(const MixedParams& params, const RowJob& job, RowTile tile,
                                             int first_row) {
  if (!walks_lists<T>(params)) return cells_in_order<T>(params, job, tile, first_row);
  const int lane = ptx::lane_afresh();
  uint32_t bits = T::kTileKeys < plan::kMaxFragmentColumns ? ~low_bits(T::kTileKeys / 4) : 0;
#pragma unroll
  for (int column = 0; column < T::kTileKeys; column += kWarpSize) {
    const bool is_used = key_in<T>(params, job, tile, column + lane) != Listing::kUnused;
    bits |= plan::lane_cells(WarpTeam::ballot(is_used), lane) << column / 4;
  }
  return {{bits, bits}};
}

}  // namespace spanattn::cuda

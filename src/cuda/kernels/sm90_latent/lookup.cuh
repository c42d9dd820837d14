// Where the keys of a pair of tiles lie, and which of their cells are visible.
//
// While wgmma reads shared memory, any other read of it takes over 100 cycles. So the job's numbers are read all at
// once, and the common cases have no branches between their loads.
#pragma once

#include "cuda/kernels/sm90_latent/shared.cuh"

namespace spanattn::sm90 {

template <class T>
class PairLookup {
 public:
  using Rows = typename LatentShared<T>::Rows;

  // Of the job's tiles n and n + 1. `count` is 1 if the second does not exist.
  SPANATTN_DEVICE PairLookup(const LatentParams& params, const cuda::RowJob& job, cuda::TileCursor<T>& cursor, int n,
                             int count)
      : params_(params) {
    int numbers[] = {job.origin + (job.item.tiles.begin + n) * T::kTileKeys, job.common.begin, job.common.end,
                     job.item.strips == nullptr, job.entries.end};
    const int64_t list = job.list;
    ptx::pin(numbers);
    const auto [first, seen_begin, seen_end, has_no_pattern, end] = numbers;
    if (cuda::walks_lists<T>(params)) {
      const plan::Integers& entries = params.listing.entries;
      if (entries.is_wide) {
        read_list(static_cast<const int64_t*>(entries.address(list)), {first, end}, {seen_begin, seen_end});
      } else {
        read_list(static_cast<const int32_t*>(entries.address(list)), {first, end}, {seen_begin, seen_end});
      }
    } else if (WarpTeam::any(has_no_pattern != 0 && seen_begin <= first && seen_end - first >= 2 * T::kTileKeys)) {
      keys_[0] = first + Rows::own_row(thread());
      keys_[1] = keys_[0] + T::kTileKeys;
    } else {
      read_edge(job, cursor, n, count);
    }
    uint32_t sequence[] = {static_cast<uint32_t>(params.pages ? job.item.sequence.index : job.item.sequence.batch),
                           job.zero_slot};
    ptx::pin(sequence);
#pragma unroll
    for (int owner = 0; owner < 2; ++owner) {
      const auto index = static_cast<int>(sequence[0]);
      places[owner] =
          params.pages ? params.pages.place(index, sequence[1] + keys_[owner]) : Pages::Place{index, keys_[owner]};
    }
#pragma unroll
    for (int owner = 0; owner < 2; ++owner) {
      if (keys_[owner] == Listing::kUnused) places[owner] = {-1, 0};
    }
  }

  // Whether TMA can load the tile: all its keys exist, and follow each other in one page.
  SPANATTN_DEVICE bool is_box(int owner) const {
    const int first = places[owner].token - Rows::own_row(thread());
    const bool fits = first >= 0 && params_.k.tokens - first >= T::kTileKeys;
    return !T::kHasBytes && params_.has_maps && is_whole_[owner] && !WarpTeam::any(!fits);
  }

  Pages::Place places[2];         // of the thread's own row
  uint32_t visible[2]{~0U, ~0U};  // both rows' CellBits

 private:
  template <class Entry>
  SPANATTN_DEVICE void read_list(const Entry* list, plan::Interval entries, plan::Interval seen) {
    const int64_t stride = params_.listing.entries.stride * params_.listing.entry_stride;
    const int last = entries.end - 1 - entries.begin;
    const int lane = thread() % cuda::kWarpSize;
    const int columns[] = {Rows::own_row(thread()), lane, lane + cuda::kWarpSize};
    Entry given[6];
#pragma unroll
    for (int n = 0; n < 6; ++n)
      given[n] = list[(entries.begin + lesser(n / 3 * T::kTileKeys + columns[n % 3], last)) * stride];
    const auto is_used = [&](int n) {
      return (n / 3 * T::kTileKeys + columns[n % 3] <= last) & (seen.begin <= given[n]) & (given[n] < seen.end);
    };
#pragma unroll
    for (int owner = 0; owner < 2; ++owner) {
      keys_[owner] = is_used(3 * owner) ? static_cast<int>(given[3 * owner]) : Listing::kUnused;
      visible[owner] = 0x10001 * (plan::lane_cells(WarpTeam::ballot(is_used(3 * owner + 1)), lane) |
                                  plan::lane_cells(WarpTeam::ballot(is_used(3 * owner + 2)), lane) << 8);
    }
  }

  SPANATTN_DEVICE void read_edge(const cuda::RowJob& job, cuda::TileCursor<T>& cursor, int n, int count) {
    keys_[0] = keys_[1] = Listing::kUnused;
#pragma unroll 1
    for (int owner = 0; owner < count; ++owner) {
      const cuda::RowTile tile = cursor.tile(job, n + owner);
      const plan::CellBits cells = cuda::cells_in_order<T>(params_, job, tile, thread() / cuda::kWarpSize * kWarpRows);
      const int key = tile.first + Rows::own_row(thread());
      keys_[1] = job.entries.begin <= key && key < job.entries.end ? key : Listing::kUnused;
      is_whole_[1] = job.entries.begin <= tile.first && job.entries.end - tile.first >= T::kTileKeys;
      visible[1] = __byte_perm(cells.rows[0], cells.rows[1], 0x5410);
      if (owner == 0) keys_[0] = keys_[1], is_whole_[0] = is_whole_[1], visible[0] = visible[1];
    }
  }

  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh() % kGroupThreads; }

  const LatentParams& params_;
  int keys_[2];
  bool is_whole_[2]{true, true};
};

}  // namespace spanattn::sm90

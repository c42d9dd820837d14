// The producer warpgroup: one thread of each warp hands out jobs, or loads Q, K or V.
#pragma once

#include "cuda/kernels/sm90_forward/pages.cuh"

namespace spanattn::sm90 {

template <class T>
SPANATTN_DEVICE void load_queries(const ForwardParams& params, ForwardShared<T>& shared) {
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    if (item.tile_count == 0) return;
    // Rows past the item's end may hold anything: they touch no other row, and are never stored.
    const TilePosition from{item.sequence.batch, item.head, T::block_rows(item).begin};
    // The buffer may be busy until the consumers are nearly waiting for this load.
    shared.q.prefetch(params.q_map, from);
    shared.q_channel.await_room(count++);
    const plan::PackedHeads packed = params.schedule.packed;
    shared.q.template load<1>(params.q_map, from, 0, shared.q_channel.filled[0],
                              packed.count * packed.queries(T::kBlockQueries));
  });
}

SPANATTN_DEVICE TilePosition position_of(const ForwardParams& params, const plan::WorkItem& item,
                                         const plan::TileVisit& visit) {
  return {item.sequence.batch, params.schedule.key_head(item.head), -visit.columns.begin, visit.first_key};
}

// `await_room()` returns the barrier that the tile fills.
template <class T, bool kIsPaged, class Tile, class AwaitRoom>
SPANATTN_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, const PageMaps& page_maps, const Pages& pages,
                               const plan::WorkItem& item, TilePosition from, const AwaitRoom& await_room) {
  if constexpr (kIsPaged) {
    const int hidden = keys_before_band(item.region, from.origin);
    PagedTile paged(pages, item.sequence, from.origin + hidden);
    paged.load(tile, page_maps, from.head, hidden - from.row, await_room());
  } else {
    tile.template load<T::kBlocks>(map, from, T::block_in_cluster(), await_room());
  }
}

template <class T, bool kIsPaged>
SPANATTN_DEVICE void load_keys(const ForwardParams& params, ForwardShared<T>& shared) {
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    int until_notice = item.tile_count - JobQueue<T>::kNotice;
    if (until_notice <= 0) shared.jobs.want_next();
    plan::for_each_tile(item, T::block_rows(item), T::kTileKeys, [&](const plan::TileVisit& visit) {
      const TilePosition from = position_of(params, item, visit);
      const uint32_t stage = shared.k_channel.stage(count);
      load_tile<T, kIsPaged>(shared.k[stage], params.k_map, params.k_pages, params.pages, item, from, [&]() -> auto& {
        shared.k_channel.await_room(count++);
        shared.visits[stage] = visit;
        return shared.k_channel.filled[stage];
      });
      if (--until_notice == 0) shared.jobs.want_next();
    });
  });
}

// It follows K's visits, because a second walk through the plan would crowd the instruction cache.
template <class T, bool kIsPaged>
SPANATTN_DEVICE void load_values(const ForwardParams& params, ForwardShared<T>& shared) {
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
#pragma unroll 1
    for (const uint32_t end = count + item.tile_count; count != end;) {
      shared.k_channel.await(count);
      const TilePosition from = position_of(params, item, shared.visits[shared.k_channel.stage(count)]);
      shared.k_channel.release_own(count);
      const uint32_t stage = shared.v_channel.stage(count);
      load_tile<T, kIsPaged>(shared.v[stage], params.v_map, params.v_pages, params.pages, item, from, [&]() -> auto& {
        shared.v_channel.await_room(count++);
        return shared.v_channel.filled[stage];
      });
    }
  });
}

}  // namespace spanattn::sm90

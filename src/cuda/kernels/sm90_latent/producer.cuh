// The producer warpgroup finds jobs, and gathers their queries and keys.
#pragma once

#include "cuda/kernels/sm90_latent/lookup.cuh"

namespace spanattn::sm90 {

template <class T>
class LatentProducer {
 public:
  SPANATTN_DEVICE LatentProducer(const LatentParams& params, LatentShared<T>& shared)
      : params_(params), shared_(shared) {}

  SPANATTN_DEVICE void run() {
    const auto finds_jobs = [] { return WarpTeam::any(thread() < cuda::kWarpSize); };
    if (finds_jobs()) shared_.finder.start(params_);
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      cuda::RowJob& job = shared_.job[shared_.jobs.stage(count)];
      if (finds_jobs()) {
        shared_.jobs.await_room(count);
        shared_.finder.find_next(params_, job);
        shared_.jobs.filled[shared_.jobs.stage(count)].arrive_if(thread() == 0);
      }
      shared_.jobs.await(count);
      if (WarpTeam::any(job.rows == 0)) return ptx::await_copies();
      if (const int tiles = WarpTeam::uniform(job.item.tile_count); tiles > 0) load_job(job, tiles);
      __syncwarp();
      shared_.jobs.release(count);
    }
  }

 private:
  using Rows = typename LatentShared<T>::Rows;
  using Tile = typename LatentShared<T>::Tile;
  // After those of the buffers.
  static constexpr int kQueryPhase = 2;
  static constexpr int kOwnerPhases = 3;
  static_assert(LatentConfig::kRows == T::kTileKeys && kGroupWarps == kHalfPanels);

  // Of the thread's own row. For a tile that is one box, the token is the first row's with its bits inverted.
  using Found = Pages::Place;

  // The two buffers become free soon after each other, and then not for long. So both tiles are looked up beforehand.
  SPANATTN_DEVICE void load_job(const cuda::RowJob& job, int tiles) {
    cuda::TileCursor<T> cursor;
    const Rows queries = query_rows(job);
    queries.prefetch(queries.template own_vector<uint16_t>(params_.q), 2 * params_.q.size);
    Found next{};
#pragma unroll 1
    for (int n = 0; n < tiles; ++n) {
      Found own = next;
      if (n % 2 == 0) {
        const int count = lesser(tiles - n, 2);
        const PairLookup<T> pair(params_, job, cursor, n, count);
        own = take(pair, 0);
        if (count > 1) next = take(pair, 1);
      }
      if (n == 0) load_queries(job);
      load_tile(job, own, n % 2);
    }
  }

  SPANATTN_DEVICE Found take(const PairLookup<T>& pair, int owner) {
    shared_.visible[owner][phases_.of(kOwnerPhases + owner)][thread()] = pair.visible[owner];
    phases_.advance(kOwnerPhases + owner);
    const Pages::Place place = pair.places[owner];
    return {place.page, pair.is_box(owner) ? ~(place.token - Rows::own_row(thread())) : place.token};
  }

  SPANATTN_DEVICE void load_tile(const cuda::RowJob& job, Found found, int owner) {
#pragma unroll 1
    for (int part = 0; part < (T::kSharesValues ? 1 : 2); ++part) {
      const bool is_keys = part == 0;
      const int buffer = is_keys ? T::key_buffer(owner) : T::value_buffer(owner);
      ptx::Barrier* filled = is_keys ? shared_.keys_filled[owner] : shared_.values_filled;
      if constexpr (T::kHasBytes) {
        fill_with_bytes(job, found, owner);
      } else {
        fill(job, found, is_keys, buffer, filled);
      }
      phases_.advance(buffer);
    }
  }

  SPANATTN_DEVICE static Rows query_rows(const cuda::RowJob& job) {
    const int row = Rows::own_row(thread());
    return {{row < job.rows ? job.item.sequence.batch : -1, job.query_of(row)}, job.head_of(row), thread()};
  }

  SPANATTN_DEVICE void load_queries(const cuda::RowJob& job) {
    const Rows rows = query_rows(job);
    const auto from = rows.vectors(params_.q);
    shared_.q_channel.await_room(phases_.of(kQueryPhase));
    phases_.advance(kQueryPhase);
    rows.template copy_panels<0, Tile::kPanels>(shared_.q, params_.q.size, from);
    signal(shared_.q_channel.filled[0]);
  }

  // The owner's half is free first, so the owner can widen that while the other is on its way.
  SPANATTN_DEVICE void fill_with_bytes(const cuda::RowJob& job, Found found, int owner) {
    const Rows rows{found, job.key_head, thread()};
    const cuda::NarrowRows<Rows, Tile> from(rows, shared_.buffers[owner], params_.k, params_.stored.format);
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      const int half = step ^ owner;
      shared_.emptied[owner][half].wait(phases_.of(owner) ^ 1);
      from.copy(half);
      signal(shared_.keys_filled[owner][half]);
    }
  }

  SPANATTN_DEVICE void fill(const cuda::RowJob& job, Found found, bool is_keys, int buffer, ptx::Barrier* filled) {
    Tile& tile = shared_.buffers[buffer];
    const auto await_room = [&](int half) { shared_.emptied[buffer][half].wait(phases_.of(buffer) ^ 1); };
    const int head = job.key_head;
    if (!WarpTeam::any(found.token < 0)) {
      const Rows rows{found, head, thread()};
      const auto signal_half = [&](int half) { signal(filled[half]); };
      const KeyFormat format = params_.stored.format;
      if constexpr (T::kSharesValues)
        return cuda::load_wide(rows, tile, format, params_.k, params_.v, await_room, signal_half);
      return cuda::load_stored<T::kElement>(rows, tile, format, is_keys ? params_.k : params_.v, params_.v, await_room,
                                            signal_half);
    }
    // Issuing a load takes long too, so each warp has its own panels.
    const TilePosition from{found.page, head, ~found.token};
    const int warp = thread() / cuda::kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool has_last = half == 1 && is_keys && warp == 0;
      const auto load = [&](int panel) {
        const CUtensorMap& map = is_keys ? params_.k_map : params_.v_map;
        if (params_.reads_once) {
          ptx::tma_load_once(map, from.box(panel), tile.address(panel), filled[half]);
        } else {
          ptx::tma_load(map, from.box(panel), tile.address(panel), filled[half]);
        }
      };
      await_room(half);
      if (ptx::lane_afresh() == 0) {
        filled[half].expect((has_last ? 2 : 1) * tile.kPanelBytes);
        load(half * kHalfPanels + warp);
        if (has_last) load(2 * kHalfPanels);
        filled[half].arrive_if(true);
      }
      __syncwarp();
    }
  }

  // Once all that the warp has stored or started to copy has landed. Only what it has widened gets a fence: as
  // in CUTLASS's cp.async pipelines, the barrier alone hands copies to wgmma.
  SPANATTN_DEVICE void signal(ptx::Barrier& filled) const {
    if (!T::kSharesValues && has_bytes(params_.stored.format)) ptx::fence_async_proxy();
    filled.expect_copies();
    __syncwarp();
    filled.arrive_if(ptx::lane_afresh() == 0);
  }

  // There are no registers for the addresses that would be worked out once.
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh() % kGroupThreads; }

  const LatentParams& params_;
  LatentShared<T>& shared_;
  Phases phases_;
};

}  // namespace spanattn::sm90

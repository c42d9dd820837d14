// The producer warpgroup finds jobs, and gathers their queries and keys.
#pragma once

#include "cuda/kernels/sm90_latent/shared.cuh"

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
  using Rows = cuda::GatheredRows<kGroupThreads, T::kTileKeys>;
  using Tile = typename LatentShared<T>::Tile;
  // After those of the buffers.
  static constexpr int kQueryPhase = 2;
  static constexpr int kOwnerPhases = 3;
  static_assert(LatentConfig::kRows == T::kTileKeys);

  // Of the thread's own row. For a tile that is one box it is that of the first row, with the token's bits inverted.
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
#pragma unroll 1
      for (int owner = 0; n % 2 == 0 && owner < lesser(tiles - n, 2); ++owner) {
        const cuda::RowTile tile = cursor.tile(job, n + owner);
        next = find(job, tile);
        if (owner == 0) own = next;
        note_visible(job, tile, owner);
      }
      if (n == 0) load_queries(job);
      load_tile(job, own, n % 2);
    }
  }

  SPANATTN_DEVICE void note_visible(const cuda::RowJob& job, cuda::RowTile tile, int owner) {
    const plan::CellBits cells = cuda::visible_cells<T>(params_, job, tile, thread() / cuda::kWarpSize * kWarpRows);
    shared_.visible[owner][phases_.of(kOwnerPhases + owner)][thread()] =
        __byte_perm(cells.rows[0], cells.rows[1], 0x5410);
    phases_.advance(kOwnerPhases + owner);
  }

  SPANATTN_DEVICE void load_tile(const cuda::RowJob& job, Found found, int owner) {
#pragma unroll 1
    for (int part = 0; part < (T::kSharesValues ? 1 : 2); ++part) {
      const bool is_keys = part == 0;
      const int buffer = is_keys ? T::key_buffer(owner) : T::value_buffer(owner);
      ptx::Barrier* filled = is_keys ? shared_.keys_filled[owner] : shared_.values_filled;
      fill(job, found, is_keys, buffer, filled);
      phases_.advance(buffer);
    }
  }

  SPANATTN_DEVICE Found find(const cuda::RowJob& job, cuda::RowTile tile) const {
    bool is_box = params_.has_maps && job.entries.begin <= tile.first && job.entries.end - tile.first >= T::kTileKeys;
    if (is_box && params_.pages) {
      const Pages& pages = params_.pages;
      const auto slot = static_cast<int>(lesser<uint32_t>(job.zero_slot + tile.first, pages.capacity - 1));
      is_box = (pages.size.divide(slot) + 1) * pages.size.value() - slot >= T::kTileKeys;
    }
    const int key = cuda::key_in<T>(params_, job, tile, is_box ? 0 : Rows::own_row(thread()));
    const Pages::Place place = cuda::place_of(params_, job, key);
    if (params_.prefetches) prefetch_key(job, {place.page, place.token + (is_box ? Rows::own_row(thread()) : 0)});
    return {place.page, is_box ? ~place.token : place.token};
  }

  SPANATTN_DEVICE void prefetch_key(const cuda::RowJob& job, Pages::Place place) const {
    const StoredKeys& stored = params_.stored;
    const TokenTensor& keys = stored.format == KeyFormat::kSplit ? params_.v : params_.k;
    const int width = stored.has_bytes() ? 1 : 2;
    const auto* bytes =
        static_cast<const uint8_t*>(keys.data) + width * keys.offset(place.page, place.token, job.key_head);
    if (stored.format == KeyFormat::kMla584) bytes = MlaToken(keys, true, place).bytes;
    Rows{place, job.key_head, thread()}.prefetch(bytes, width * keys.size);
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

  SPANATTN_DEVICE void fill(const cuda::RowJob& job, Found found, bool is_keys, int buffer, ptx::Barrier* filled) {
    Tile& tile = shared_.buffers[buffer];
    const auto await_room = [&](int half) { shared_.emptied[buffer][half].wait(phases_.of(buffer) ^ 1); };
    const int head = job.key_head;
    if (!WarpTeam::any(found.token < 0)) {
      return cuda::load_stored<T::kElement>(Rows{found, head, thread()}, tile, params_.stored.format,
                                            is_keys ? params_.k : params_.v, params_.v, await_room,
                                            [&](int half) { signal(filled[half]); });
    }
    const TilePosition from{found.page, head, ~found.token};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int end = half == 0 ? kHalfPanels : is_keys ? Tile::kPanels : 2 * kHalfPanels;
      await_room(half);
      if (thread() == 0) {
        filled[half].expect((end - half * kHalfPanels) * tile.kPanelBytes);
#pragma unroll
        for (int panel = half * kHalfPanels; panel < end; ++panel)
          ptx::tma_load(is_keys ? params_.k_map : params_.v_map, from.box(panel), tile.address(panel), filled[half]);
      }
      filled[half].arrive_if(ptx::lane_afresh() == 0);
    }
  }

  // Once all that the warp has stored or started to copy has landed.
  SPANATTN_DEVICE void signal(ptx::Barrier& filled) const {
    if (params_.stored.has_bytes()) ptx::fence_async_proxy();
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

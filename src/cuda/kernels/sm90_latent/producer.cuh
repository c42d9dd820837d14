// The producer warpgroup finds jobs, and gathers their queries and keys.
#pragma once

#include "cuda/kernels/sm90_latent/shared.cuh"
#include "cuda/tile/gathered_rows.cuh"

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
      if (job.rows == 0) return ptx::await_copies();
      if (job.item.tile_count > 0) load_job(job);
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

  // Each tile is looked up, and fetched into L2, one turn ahead: a buffer is free too briefly to hide a trip to memory.
  SPANATTN_DEVICE void load_job(const cuda::RowJob& job) {
    cuda::TileCursor<T> cursor;
    Found next{};
#pragma unroll 1
    for (int n = -1; n < job.item.tile_count; ++n) {
      const Found own = next;
      if (n + 1 < job.item.tile_count) {
        const cuda::RowTile tile = cursor.tile(job, n + 1);
        note_visible(job, tile, (n + 1) & 1);
        next = find(job, tile);
      }
      if (n < 0) {
        load_queries(job);
      } else {
        load_tile(job, own, n & 1);
      }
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
      load_panels<0, kHalfPanels>(job, found, is_keys, buffer, filled[0]);
      signal(filled[0]);
      load_panels<kHalfPanels, 2 * kHalfPanels>(job, found, is_keys, buffer, filled[1]);
      if (is_keys) load_panels<2 * kHalfPanels, Tile::kPanels>(job, found, is_keys, buffer, filled[1]);
      signal(filled[1]);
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
    const bool prefetches = (params_.tuning & 2) == 0 && ((params_.tuning & 4) == 0 || job.first_result_head == 0);
    if (prefetches && is_box) {
      if (thread() == 0) Tile::prefetch(params_.k_map, {place.page, job.key_head, place.token});
    } else if (prefetches && place.page >= 0 && (thread() & 7) < Rows::kPasses) {
      prefetch_key(job, place);
    }
    return {place.page, is_box ? ~place.token : place.token};
  }

  SPANATTN_DEVICE void prefetch_key(const cuda::RowJob& job, Pages::Place place) const {
    const StoredKeys& stored = params_.stored;
    const TokenTensor& keys = stored.format == KeyFormat::kSplit ? params_.v : params_.k;
    const int width = stored.has_bytes() ? 1 : 2;
    const auto* bytes =
        static_cast<const uint8_t*>(keys.data) + width * keys.offset(place.page, place.token, job.key_head);
    if (stored.format == KeyFormat::kMla584) bytes = MlaToken(keys, true, place).bytes;
    if (width * keys.size >= 16) ptx::bulk_prefetch(bytes, width * keys.size & ~15);
  }

  SPANATTN_DEVICE void load_queries(const cuda::RowJob& job) {
    const int row = Rows::own_row(thread());
    const Rows rows{{row < job.rows ? job.item.sequence.batch : -1, job.query_of(row)}, job.head_of(row), thread()};
    if (row < job.rows && (thread() & 7) < Rows::kPasses && (params_.tuning & 8) == 0)
      ptx::bulk_prefetch(rows.template own_vector<uint16_t>(params_.q), 2 * params_.q.size);
    shared_.q_channel.await_room(phases_.of(kQueryPhase));
    phases_.advance(kQueryPhase);
    rows.template copy_panels<0, Tile::kPanels>(shared_.q, params_.q);
    signal(shared_.q_channel.filled[0]);
  }

  template <int kFirst, int kEnd>
  SPANATTN_DEVICE void load_panels(const cuda::RowJob& job, Found found, bool is_keys, int buffer,
                                   ptx::Barrier& filled) {
    Tile& tile = shared_.buffers[buffer];
    const auto await_room = [&] {
      if constexpr (kFirst <= kHalfPanels) shared_.emptied[buffer][kFirst / kHalfPanels].wait(phases_.of(buffer) ^ 1);
    };
    if (!WarpTeam::any(found.token < 0)) {
      const Rows rows{found, job.key_head, thread()};
      cuda::load_stored<T::kElement, kFirst, kEnd>(rows, tile, params_.stored.format, is_keys ? params_.k : params_.v,
                                                   params_.v, await_room);
      return;
    }
    await_room();
    if (thread() != 0) return;
    const TilePosition from{found.page, job.key_head, ~found.token};
    filled.expect((kEnd - kFirst) * tile.kPanelBytes);
#pragma unroll
    for (int panel = kFirst; panel < kEnd; ++panel)
      ptx::tma_load(is_keys ? params_.k_map : params_.v_map, from.box(panel), tile.address(panel), filled);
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

// The jobs of kernels with mixed rows. Decoding, a plan's tickets and lists of keys all come down to one kind of job.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/pipeline/tickets.cuh"
#include "cuda/ptx/mma.cuh"
#include "plan/list_order.hpp"

namespace spanattn::cuda {

// Row r is query r / heads of head r % heads. An entry is a key, or else a place in the one query's list.
struct RowJob {
  plan::WorkItem item;  // `head` is the first
  int heads;
  int rows;  // 0 once the work has run out
  int key_head;
  int origin;              // the first entry of tile 0
  plan::Interval entries;  // that are loaded
  plan::Interval common;   // the keys that the band shows to all rows
  int64_t list;            // its start
  uint32_t zero_slot;      // of a paged sequence: what a key's index adds to
  int result_heads;        // of each query in a piece's result, and the first of them that is this job's
  int first_result_head;
  float k_scale, v_scale;

  // A row past the last repeats it.
  SPANATTN_DEVICE int query_of(int row) const { return item.region.queries.begin + lesser(row, rows - 1) / heads; }
  SPANATTN_DEVICE int head_of(int row) const { return item.head + row % heads; }
  SPANATTN_DEVICE int result_row(int row) const { return row / heads * result_heads + first_result_head + row % heads; }
};

// A kernel's traits say which walks it is compiled for.
template <class T>
SPANATTN_DEVICE bool walks_lists(const MixedParams& params) {
  return T::kWalksLists && (!T::kWalksShares || params.walk == Walk::kLists);
}

template <class T>
SPANATTN_DEVICE bool walks_tickets(const MixedParams& params) {
  return T::kWalksTickets && params.walk == Walk::kTickets;
}

template <class T>
SPANATTN_DEVICE bool walks_rows(const MixedParams& params) {
  return T::kWalksRows && params.walk == Walk::kRows;
}

// It lies in shared memory, and one whole warp calls it.
template <class T>
class JobFinder {
 public:
  SPANATTN_DEVICE void start(const MixedParams& params) {
    const Schedule& schedule = params.schedule;
    const auto block = static_cast<int>(blockIdx.x);
    if (walks_rows<T>(params) || walks_lists<T>(params) || walks_tickets<T>(params)) {
      if (is_writer()) ticket_ = -1;
      if (is_writer() && walks_tickets<T>(params)) cut_ = schedule.last_wave.cut(count_tickets(schedule));
    } else {
      WarpTeam warp;
      const int packs = params.decoding.packs();
      const plan::Decoding::Cursor cursor = params.decoding.start(schedule.plan, block / packs, warp);
      if (is_writer()) cursor_ = cursor;
      if (is_writer() && params.splits != nullptr && !params.decoding.records_by_sequence && block % packs == 0)
        params.splits[cursor.share].count = 0;
    }
    __syncwarp();
  }

  SPANATTN_DEVICE void find_next(const MixedParams& params, RowJob& job) {
    const bool is_found = walks_rows<T>(params)      ? take_row(params, job)
                          : walks_lists<T>(params)   ? take_list(params, job)
                          : walks_tickets<T>(params) ? take_ticket(params, job)
                                                     : take_piece(params, job);
    if (is_writer()) {
      const plan::WorkItem& item = job.item;
      job.rows = is_found ? item.region.queries.size() * job.heads : 0;
      const bool has_keys = is_found && item.tile_count > 0;
      if (has_keys && params.pages) job.zero_slot = params.pages.slot_of(item.sequence, 0);
      if constexpr (T::kHasScales) {
        job.k_scale = has_keys ? params.stored.k_scale.at(item.sequence.index, job.key_head) : 1;
        job.v_scale = has_keys ? params.stored.v_scale.at(item.sequence.index, job.key_head) : 1;
      }
    }
    __syncwarp();
  }

 private:
  SPANATTN_DEVICE static bool is_writer() { return WarpTeam::member() == 0; }

  // A job whose tiles start at its first entry, for a pack of plan::Decoding.
  SPANATTN_DEVICE static void describe(const MixedParams& params, const plan::DecodingPiece& piece, int pack,
                                       RowJob& job) {
    const plan::Interval heads = params.decoding.heads_of(pack);
    plan::WorkItem& item = job.item;
    item.sequence = piece.sequence;
    item.head = heads.begin;
    item.region = params.decoding.band.within(piece.sequence);
    item.region.queries = piece.split.queries;
    item.tile_count = ceil_div(piece.keys.size(), +T::kTileKeys);
    item.tiles = {0, item.tile_count};
    item.strips = nullptr;
    item.result = piece.split.count > 1 ? piece.split.result(piece.index) : -1;
    job.heads = heads.size();
    job.key_head = pack / params.decoding.packs_per_key_head();
    job.origin = piece.keys.begin;
    job.entries = piece.keys;
    job.common = item.region.full_keys(item.region.queries) & piece.keys;
    job.result_heads = params.decoding.heads;
    job.first_result_head = heads.begin;
    if (params.splits != nullptr && pack == 0 && piece.index == 0) params.splits[piece.record] = piece.split;
  }

  SPANATTN_DEVICE bool take_piece(const MixedParams& params, RowJob& job) {
    WarpTeam warp;
    plan::Decoding::Cursor cursor = cursor_;
    plan::DecodingPiece piece;
    if (!params.decoding.take_next(params.schedule.plan, cursor, warp, piece)) return false;
    __syncwarp();
    if (is_writer()) {
      cursor_ = cursor;
      describe(params, piece, static_cast<int>(blockIdx.x) % params.decoding.packs(), job);
    }
    return true;
  }

  // Each block has one job.
  SPANATTN_DEVICE bool take_row(const MixedParams& params, RowJob& job) {
    if (ticket_ >= 0) return false;
    const auto block = static_cast<int>(blockIdx.x);
    const int pieces = params.even_cut.pieces;
    const int result = block / params.decoding.packs();
    __syncwarp();
    if (is_writer()) {
      ticket_ = block;
      describe(params, params.decoding.even_piece(params.schedule.plan.batch, result / pieces, result % pieces, pieces),
               block % params.decoding.packs(), job);
    }
    return true;
  }

  SPANATTN_DEVICE bool take_ticket(const MixedParams& params, RowJob& job) {
    if (is_writer()) {
      const Schedule& schedule = params.schedule;
      plan::WorkItem& item = job.item;
      for (bool is_found = false; !is_found; is_found = !item.region.queries.empty()) {
        ticket_ = ticket_ < 0 ? first_ticket(schedule, cut_.tickets) : next_ticket(schedule, ticket_);
        if (ticket_ >= cut_.tickets) break;
        item = plan::LastWave::item(schedule.order, schedule.plan, cut_, ticket_);
      }
      job.heads = job.result_heads = schedule.packed.count;
      job.first_result_head = 0;
      job.key_head = schedule.key_head(item.head);
      job.origin = item.region.keys.begin;
      job.entries = item.region.touched_keys(item.region.queries);
      job.common = item.region.full_keys(item.region.queries);
    }
    __syncwarp();
    return ticket_ < cut_.tickets;
  }

  SPANATTN_DEVICE bool take_list(const MixedParams& params, RowJob& job) {
    const plan::EvenCut cut = params.even_cut;
    const plan::Batch& batch = params.schedule.plan.batch;
    const int ticket = ticket_ < 0 ? static_cast<int>(blockIdx.x) : ticket_ + static_cast<int>(gridDim.x);
    if (ticket >= cut.jobs) return false;
    const auto [row, query, index, pack] = plan::list_piece_of(ticket, params.decoding, batch.queries, cut.pieces);
    const ListingQuery own(batch, params.decoding.band, row, query);
    const int64_t start = params.listing.start_of(row, query, pack / params.decoding.packs_per_key_head());
    const plan::Interval all =
        plan::Interval{0, params.listing.length}.slice(index * cut.piece_length, cut.piece_length);
    prefetch_entries(params.listing, start, all);
    const plan::Interval entries = without_unused_end(params.listing, start, own.seen, all);
    __syncwarp();
    if (is_writer()) {
      ticket_ = ticket;
      const int list = row * batch.queries + query;
      const int first = list * cut.pieces;
      const plan::Split split{row, {query, query + 1}, {0, params.decoding.heads}, cut.pieces, first, first + 1};
      describe(params, {own.sequence, entries, split, index, list}, pack, job);
      job.common = own.seen;
      job.list = start;
    }
    return true;
  }

  SPANATTN_DEVICE static void prefetch_entries(const Listing& listing, int64_t start, plan::Interval entries) {
    constexpr int kLineEntries = 16;  // or twice as many
#pragma unroll 1
    for (int n = entries.begin + WarpTeam::member() * kLineEntries; n < entries.end; n += kWarpSize * kLineEntries)
      ptx::prefetch_line(listing.entries.address(start + n * listing.entry_stride));
  }

  // Lists are often padded to one length, which should cost nothing.
  SPANATTN_DEVICE static plan::Interval without_unused_end(const Listing& listing, int64_t start, plan::Interval seen,
                                                           plan::Interval entries) {
    constexpr int kInFlight = 4;
    if (seen.empty()) return {};
    for (int end = entries.end; end > entries.begin; end -= kInFlight * kWarpSize) {
      int last = -1;
#pragma unroll
      for (int n = kInFlight; n > 0; --n) {
        const int entry = greater(end - n * kWarpSize + WarpTeam::member(), entries.begin);
        if (listing.key_at(start, entry, seen) != Listing::kUnused) last = entry;
      }
      last = WarpTeam::max_all(last);
      if (last >= 0) return {entries.begin, last + 1};
    }
    return {};
  }

  plan::Decoding::Cursor cursor_;
  plan::LastWave::Cut cut_;
  int ticket_;
};

// For a block all of whose warps run each job together. It lies in shared memory.
template <class T>
struct BlockJobs {
  // The next job is found between a job's `start()` and `finish()`, while its first loads are on their way.
  template <class Start, class Finish>
  SPANATTN_DEVICE void run_each(const MixedParams& params, const Start& start, const Finish& finish) {
    constexpr int kWords = sizeof(RowJob) / 4;
    static_assert(kWords <= 2 * kWarpSize);
    if (threadIdx.x < kWarpSize) finder.start(params);
#pragma unroll 1
    for (bool has_job = false;; has_job = true) {
      if (has_job) start();
      if (threadIdx.x < kWarpSize) finder.find_next(params, next);
      if (has_job) finish();
      __syncthreads();
      if (next.rows == 0) return;
      if (const int n = ptx::thread_afresh(); n < kWords)
        reinterpret_cast<uint32_t*>(&current)[n] = reinterpret_cast<const uint32_t*>(&next)[n];
      __syncthreads();
    }
  }

  RowJob current, next;
  JobFinder<T> finder;
};

}  // namespace spanattn::cuda

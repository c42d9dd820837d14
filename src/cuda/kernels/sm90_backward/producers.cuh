// The producers that feed the consumers: one thread hands out jobs and loads their tiles, and a warp their statistics.
#pragma once

#include "cuda/kernels/sm90_backward/shared.cuh"

namespace spanattn::sm90 {

template <class T>
class BackwardLoader {
 public:
  SPANATTN_DEVICE BackwardLoader(const BackwardParams& params, BackwardShared<T>& shared)
      : params_(params), shared_(shared) {}

  // A ticket is a tile of keys, and gives one job for each query head that reads them, or one for all if it sweeps.
  SPANATTN_DEVICE void run() {
    const cuda::Schedule& schedule = params_.schedule;
    int tickets = T::kCanCut && params_.cut.pieces > 1 ? params_.cut.tickets : count_tickets(schedule);
    if (T::kHasSidePasses && gives_way(params_.side)) tickets = 0;
    int ticket = first_ticket(schedule, tickets);
    int member = 0;
    for (uint32_t job = 0;; ++job, ++member) {
      if (member == params_.ticket_jobs) {
        member = 0;
        ticket = next_ticket(schedule, ticket);
      }
      shared_.job_channel.await_room(job);
      write(shared_.job(job), ticket < tickets ? ticket : -1, member);
      shared_.job_channel.filled[shared_.job_channel.stage(job)].arrive_if(true);
      // Read back, since ptxas keeps nothing that hangs on an atomic's result in uniform registers.
      shared_.job_channel.await(job);
      if (shared_.job(job).stops != 0) break;
      load_job(shared_.job(job).item, member);
    }
    take_stage(nullptr, {});
  }

 private:
  // A negative ticket stops the block.
  SPANATTN_DEVICE void write(ListedJob& job, int ticket, int member) {
    const cuda::Schedule& schedule = params_.schedule;
    job.stops = ticket < 0 ? 1 : 0;
    if (ticket < 0) return;
    if (schedule.jobs != nullptr) {
      copy(job, schedule.jobs[ticket * params_.ticket_jobs + member]);
      if (T::kHasSidePasses && params_.side && member == 0) await_prepared(job.item);
    } else {
      const int whole = T::kCanCut ? plan::LastWave::uncut(params_.cut, ticket) : ticket;
      job.item = schedule.order.item(schedule.plan, whole, member);
      if (T::kCanCut && ticket >= params_.cut.whole_tickets) {
        ptx::forget_memory();  // the item is cut where it lies, for want of registers
        plan::LastWave::narrow(job.item, params_.cut, ticket);
      }
    }
  }

  SPANATTN_DEVICE void await_prepared(const plan::WorkItem& item) const {
    T::unit_of(params_, item).await_prepared(cuda::count_shares(item.sequence) * params_.ticket_heads.value());
    ptx::fence_global_async_proxy();
  }

  SPANATTN_DEVICE static void copy(ListedJob& to, const ListedJob& from) {
#pragma unroll
    for (int n = 0; n < sizeof(ListedJob) / sizeof(uint4); ++n)
      ptx::copy_chunk(ptx::shared_address(&to) + n * sizeof(uint4), reinterpret_cast<const uint4*>(&from) + n);
    ptx::await_copies();
  }

  // K and V have one buffer, which is busy until the previous ticket's last product. So they are fetched as far as L2,
  // and loaded once the stages are full of this job's queries.
  SPANATTN_DEVICE void load_job(const plan::WorkItem& item, int member) {
    const bool has_new_keys = member == 0;
    int until_keys = has_new_keys ? T::kQueryStages : 0;
    if (has_new_keys) {
      shared_.k.prefetch(params_.k_map, keys_of(item));
      shared_.v.prefetch(params_.v_map, keys_of(item));
    }
    const plan::WorkOrder& order = params_.schedule.order;
    constexpr plan::TileShape kTile{T::kBlockKeys, T::kTileQueries};
    const int sweep = T::kCanSweep ? order.sweep_of(item, kTile) : 0;
    const bool prefetches_sums =
        T::kHasSidePasses && sweep != 0 && params_.side && order.is_in_lockstep(item.sequence, kTile);
#pragma unroll 1
    for (int n = 0; n < (sweep != 0 ? item.tile_count * params_.job_heads : 1); ++n) {
      Interval tiles = item.tiles;
      int head = item.head;
      if (sweep != 0) {
        const int passed = params_.ticket_heads.divide(n);
        tiles.begin = sweep > 0 ? tiles.begin + passed : tiles.end - 1 - passed;
        tiles.end = tiles.begin + 1;
        head += n - passed * order.heads_per_ticket;
      }
      plan::for_each_tile_in(item, tiles, item.region.queries, T::kTileQueries, [&](plan::TileVisit visit) {
        const TilePosition from{item.sequence.batch, head, -visit.columns.begin, visit.first_key};
        visit.first_key += (head - item.head) * params_.rows.head_distance<T::kSumColumns>();
        const uint32_t stage =
            take_stage(params_.rows.statistics + params_.rows.index(from.batch, from.head, from.origin), visit);
        shared_.q[stage].template load<1>(params_.q_map, from, 0, shared_.stage_loaded[stage]);
        shared_.dout[stage].template load<1>(params_.dout_map, from, 0, shared_.stage_loaded[stage]);
        if (prefetches_sums) prefetch_sums(from);
        if (--until_keys == 0) load_keys(item);
      });
    }
    if (until_keys > 0) load_keys(item);
  }

  // Beside the passes, memory is so busy that additions which miss L2 would hold the adders up.
  SPANATTN_DEVICE void prefetch_sums(const TilePosition& queries) const {
#pragma unroll 1
    for (int column = 0; column < T::kHeadSize; column += T::kSumColumns) {
      ptx::bulk_prefetch(params_.rows.dq_slab<T::kSumColumns>(queries.batch, queries.head, queries.origin, column),
                         (T::kTileQueries + queries.row) * T::kSumColumns * sizeof(float));
    }
  }

  SPANATTN_DEVICE void load_keys(const plan::WorkItem& item) {
    const TilePosition from = keys_of(item);
    shared_.key_channel.await_room(tickets_++);
    shared_.k.template load<1>(params_.k_map, from, 0, shared_.key_channel.filled[0]);
    shared_.v.template load<1>(params_.v_map, from, 0, shared_.key_channel.filled[0]);
  }

  SPANATTN_DEVICE TilePosition keys_of(const plan::WorkItem& item) const {
    // Schedule::key_head() would keep one more number in a register, and spill.
    const int key_head = item.head / params_.schedule.heads_per_key_head.value();
    return {item.sequence.batch, key_head, -T::empty_rows(item), item.region.queries.begin};
  }

  SPANATTN_DEVICE uint32_t take_stage(const cuda::RowStatistics* statistics, const plan::TileVisit& visit) {
    const uint32_t stage = shared_.query_channel.stage(tiles_);
    shared_.query_channel.await_room(tiles_++);
    static_cast<plan::TileVisit&>(shared_.notes[stage].visit) = visit;
    shared_.notes[stage].visit.statistics = statistics;
    shared_.stage_taken[stage].arrive_if(true);
    return stage;
  }

  const BackwardParams& params_;
  BackwardShared<T>& shared_;
  uint32_t tickets_ = 0;
  uint32_t tiles_ = 0;
};

// By a whole warp: a tile's statistics start at any token, and the consumers want each kind together.
template <class T>
SPANATTN_DEVICE void stream_statistics(BackwardShared<T>& shared) {
  for (uint32_t count = 0;; ++count) {
    const uint32_t stage = shared.query_channel.stage(count);
    shared.stage_taken[stage].wait(shared.query_channel.parity(count));
    auto& notes = shared.notes[stage];
    if (notes.visit.statistics == nullptr) return;
    bool has_peaks = false;
    uint32_t keyless = 0;
    const auto row_at = [&](int first) {
      return notes.visit.statistics[greater(first + WarpTeam::member() - notes.visit.columns.begin, 0)];
    };
    const auto note = [&](int first, const cuda::RowStatistics& row) {
      const int column = first + WarpTeam::member();
      notes.offset[column] = row.offset;
      notes.delta[column] = row.delta;
      notes.peak[column] = row.peak;
      keyless |= (row.offset == INFINITY ? 1 : 0) << first / cuda::kWarpSize;
      has_peaks = has_peaks || row.peak != 0;
    };
#pragma unroll
    for (int first = 0; first < T::kTileQueries; first += 2 * cuda::kWarpSize) {
      const cuda::RowStatistics rows[] = {row_at(first), row_at(first + cuda::kWarpSize)};  // one wait for both
      note(first, rows[0]);
      note(first + cuda::kWarpSize, rows[1]);
    }
    const uint32_t flags =
        (notes.visit.tests != 0 ? notes.kIsMasked : 0) | (WarpTeam::any(has_peaks) ? notes.kHasPeaks : 0);
    if (WarpTeam::member() == 0) notes.visit.flags = flags;

    // A query that saw no key may hold anything, and 0 x NaN would carry that into dK and dV.
    shared.stage_loaded[stage].wait(shared.query_channel.parity(count));
    for (; keyless != 0; keyless &= keyless - 1) {
      const int row = lowest_bit(keyless) * cuda::kWarpSize + WarpTeam::member();
      shared.q[stage].clear_row(row);
      shared.dout[stage].clear_row(row);
      ptx::fence_async_proxy();
    }
    __syncwarp();
    shared.query_channel.filled[stage].arrive_if(WarpTeam::member() == 0);
  }
}

}  // namespace spanattn::sm90

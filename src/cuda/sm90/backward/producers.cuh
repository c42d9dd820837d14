// The producer warpgroup: one thread hands out jobs, one loads K and V, one Q and dO, and a warp their statistics.
#pragma once

#include "cuda/sm90/backward/shared.cuh"

namespace spanattn::sm90 {

// A ticket is a tile of keys, and gives one job for each query head that reads them.
template <class T>
SPANATTN_DEVICE void schedule_key_tiles(const Schedule& schedule, JobQueue<T>& jobs) {
  const int tickets = count_tickets(schedule);
  // Where jobs wait for earlier tickets, none may be kept for a block that has yet to start.
  const int dealt = schedule.order.keeps_order ? 0 : static_cast<int>(gridDim.x);
  int ticket = dealt == 0 && tickets > 0 ? next_ticket(schedule, 0, 0) : static_cast<int>(blockIdx.x);
  int member = 0;
  for (uint32_t issued = 0;; ++issued, ++member) {
    if (issued > 0) jobs.await_want_after(issued - 1);
    if (issued >= JobQueue<T>::kSlots) jobs.retire(issued - JobQueue<T>::kSlots);
    if (member == schedule.order.heads_per_ticket) {
      member = 0;
      ticket = next_ticket(schedule, ticket, dealt);
    }
    if (ticket >= tickets) return jobs.publish(issued, {.kind = Job::kStop});
    jobs.publish(issued, {schedule.order.item(schedule.plan, ticket, member)});
  }
}

template <class T>
SPANATTN_DEVICE void load_key_tiles(const BackwardParams& params, BackwardShared<T>& shared) {
  const int heads = params.schedule.order.heads_per_ticket;
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    if (item.head % heads != 0) return;
    const TilePosition from{item.sequence.batch, item.head / heads, -T::empty_rows(item), item.region.queries.begin};
    // The buffers are busy until the previous ticket's last product, so the consumers will be waiting for this load.
    shared.k.prefetch(params.k_map, from);
    shared.v.prefetch(params.v_map, from);
    shared.key_channel.await_room(count++);
    shared.k.template load<1>(params.k_map, from, 0, shared.key_channel.filled[0]);
    shared.v.template load<1>(params.v_map, from, 0, shared.key_channel.filled[0]);
  });
}

template <class T>
SPANATTN_DEVICE void stream_queries(const BackwardParams& params, BackwardShared<T>& shared) {
  uint32_t count = 0;
  const auto take_slot = [&](const cuda::RowStatistics* statistics, const plan::TileVisit& visit, float* dq_sums) {
    const uint32_t slot = shared.query_channel.slot(count);
    shared.query_channel.await_room(count);
    shared.dq_targets[count++ % DqTarget::kRing] = {dq_sums, visit.first_key, visit.columns.begin};
    shared.notes[slot].statistics = statistics;
    shared.notes[slot].visit = visit;
    shared.slot_taken[slot].arrive_if(true);
    return slot;
  };
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    int until_notice = item.tile_count - JobQueue<T>::kNotice;
    if (until_notice <= 0) shared.jobs.want_next();
    plan::for_each_tile_in(item, item.tiles, item.region.queries, T::kTileQueries, [&](const plan::TileVisit& visit) {
      const TilePosition from{item.sequence.batch, item.head, -visit.columns.begin, visit.first_key};
      const uint32_t slot = take_slot(params.rows.statistics + params.rows.index(from.batch, from.head, from.origin),
                                      visit, params.rows.dq_slab(from.batch, from.head, from.origin + from.row, 0));
      shared.q[slot].template load<1>(params.q_map, from, 0, shared.slot_loaded[slot]);
      shared.dout[slot].template load<1>(params.dout_map, from, 0, shared.slot_loaded[slot]);
      if (--until_notice == 0) shared.jobs.want_next();
    });
  });
  take_slot(nullptr, {}, nullptr);
}

// By a whole warp: a tile's statistics start at any token, and the consumers want each kind together.
template <class T>
SPANATTN_DEVICE void stream_statistics(BackwardShared<T>& shared) {
  for (uint32_t count = 0;; ++count) {
    const uint32_t slot = shared.query_channel.slot(count);
    shared.slot_taken[slot].wait(shared.query_channel.parity(count));
    auto& notes = shared.notes[slot];
    if (notes.statistics == nullptr) return;
    bool has_peaks = false;
    uint32_t keyless = 0;
#pragma unroll
    for (int first = 0; first < T::kTileQueries; first += cuda::kWarpSize) {
      const int column = first + WarpTeam::rank();
      const cuda::RowStatistics row = notes.statistics[greater(column - notes.visit.columns.begin, 0)];
      notes.offset.set(column, row.offset);
      notes.delta.set(column, row.delta);
      notes.peak.set(column, row.peak);
      keyless |= (row.offset == INFINITY ? 1 : 0) << first / cuda::kWarpSize;
      has_peaks = has_peaks || row.peak != 0;
    }
    has_peaks = WarpTeam::any(has_peaks);
    if (WarpTeam::rank() == 0) notes.has_peaks = has_peaks;

    // A query that saw no key may hold anything, and 0 x NaN would carry that into dK and dV.
    shared.slot_loaded[slot].wait(shared.query_channel.parity(count));
    for (; keyless != 0; keyless &= keyless - 1) {
      const int row = lowest_bit(keyless) * cuda::kWarpSize + WarpTeam::rank();
      shared.q[slot].clear_row(row);
      shared.dout[slot].clear_row(row);
      ptx::fence_async_proxy();
    }
    __syncwarp();
    shared.query_channel.filled[slot].arrive_if(WarpTeam::rank() == 0);
  }
}

}  // namespace spanattn::sm90

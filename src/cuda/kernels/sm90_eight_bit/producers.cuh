// The loaders: one thread brings each job's queries and statistics, and another its records of K and V.
#pragma once

#include "cuda/kernels/sm90_eight_bit/shared.cuh"

namespace spanattn::sm90 {

template <class T>
SPANATTN_DEVICE void load_queries(const EightBitParams& params, EightBitShared<T>& shared) {
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    if (item.tile_count == 0) return;
    shared.q_channel.await_room(count);
    ptx::Barrier& landed = shared.q_channel.filled[0];
    // Rows past the item's end may hold anything: they touch no other row, and are never stored.
    const TilePosition from{item.sequence.batch, item.head, T::block_rows(item).begin};
    const plan::PackedHeads packed = params.schedule.packed;
    shared.q.template load<1>(params.q_map, from, 0, landed, packed.count * packed.queries(T::kBlockQueries));
    const int key_head = params.schedule.key_head(item.head);
    landed.arrive_expecting(sizeof(typename T::Statistics));
    ptx::bulk_load(params.quantised.template statistics<T::kHeadSize>(key_head, item.sequence.index),
                   ptx::shared_address(&shared.statistics[count++ % 2]), sizeof(typename T::Statistics), landed);
  });
}

template <class T>
SPANATTN_DEVICE void load_records(const EightBitParams& params, EightBitShared<T>& shared) {
  constexpr int kShareBytes = sizeof(typename T::Record) / T::kBlocks;  // that each block loads for all
  uint32_t count = 0;
  for_each_job(shared.jobs, [&](const plan::WorkItem& item) {
    int until_notice = item.tile_count - JobQueue<T>::kNotice;
    if (until_notice <= 0) shared.jobs.want_next();
    const auto* records = params.quantised.template record<T::kHeadSize>(
        params.schedule.key_head(item.head),
        cuda::QuantisedKeys::Tiles::first_of(params.schedule.plan.batch, item.sequence));
    plan::for_each_tile(item, T::block_rows(item), cuda::kRecordKeys, [&](const plan::TileVisit& visit) {
      const auto tile = static_cast<uint32_t>(visit.first_key - item.sequence.keys.begin) / cuda::kRecordKeys;
      const int first_byte = T::block_in_cluster() * kShareBytes;
      const std::byte* from = reinterpret_cast<const std::byte*>(records + tile) + first_byte;
      RecordStage<T>& stage = shared.stages[shared.record_channel.stage(count)];
      ptx::Barrier& landed = shared.record_channel.filled[shared.record_channel.stage(count)];
      shared.record_channel.await_room(count++);
      stage.visit = visit;
      landed.arrive_expecting(sizeof(typename T::Record));
      ptx::bulk_load<T::kBlocks>(from, ptx::shared_address(&stage.record) + first_byte, kShareBytes, landed);
      if (--until_notice == 0) shared.jobs.want_next();
    });
  });
}

}  // namespace spanattn::sm90

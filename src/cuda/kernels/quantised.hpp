// K and V in eight bits, as support/quantise.cu writes them and the 8-bit kernels read them.
//
// Each sequence and key head has its own records, one for each tile of keys. A record is laid out as the tensor cores
// read it, so one copy brings it into shared memory. As in plan::TileVisit, a short last tile fills the last columns.
#pragma once

#include "core/kernel.hpp"
#include "plan/arena.hpp"
#include "plan/segments.hpp"

namespace spanattn::cuda {

inline constexpr int kRecordKeys = 128;
inline constexpr uint32_t kFourE4m3Ones = 0x38383838;

// Where a byte of a tile lies whose rows have 64 or 128 bytes. Each 16 bytes move together.
template <int kRowBytes>
SPANATTN_HD constexpr int swizzled_offset(int row, int byte) {
  const int offset = row * kRowBytes + byte;
  return offset ^ (offset >> 3 & (kRowBytes - 16));
}

// The column whose value is a row's n-th byte in V. In this order a thread's scores become its share of P in place.
SPANATTN_HD constexpr int column_at_byte(int n) { return (n & ~14) | (n & 12) >> 1 | (n & 2) << 2; }

// The lane of each four that holds a column's scores.
SPANATTN_HD constexpr int lane_of_column(int column) { return column / 2 % 4; }

template <int kHeadSize>
struct alignas(128) QuantisedRecord {
  float key_scales[4];                             // by lane_of_column()
  alignas(128) int8_t k[kRecordKeys * kHeadSize];  // a row for each key, less the mean
  uint8_t v[kHeadSize * kRecordKeys];              // e4m3; a row for each channel, less its mean

  // For a kernel without FP8, a record ends before V.
  SPANATTN_HD static constexpr size_t bytes(bool has_values) {
    return sizeof(QuantisedRecord) - (has_values ? 0 : sizeof(v));
  }
};

// Of one sequence and key head.
template <int kHeadSize>
struct alignas(16) ChannelStatistics {
  float key_means[kHeadSize];
  float value_means[kHeadSize];
  float value_scales[kHeadSize];
};

// Of one channel, over some of a sequence's keys.
struct alignas(16) ChannelSums {
  float key_sum, value_sum, lowest_value, highest_value;
};

// Numbers the pieces of kKeys keys into which all sequences are cut. It leaves gaps, and so needs no sum over lengths.
template <int kKeys>
struct KeyPieces {
  static constexpr int kSize = kKeys;

  struct Piece {
    plan::Sequence sequence;
    plan::Interval keys;  // empty in a gap
  };

  SPANATTN_HD static int in_a_row(const plan::Batch& batch) {
    return batch.is_packed ? batch.keys / kKeys + batch.packed_sequences : ceil_div(batch.keys, kKeys);
  }
  SPANATTN_HD static int count(const plan::Batch& batch) { return batch.rows * in_a_row(batch); }

  SPANATTN_HD static int first_of(const plan::Batch& batch, const plan::Sequence& sequence) {
    return batch.is_packed ? sequence.keys.begin / kKeys + sequence.index : sequence.batch * in_a_row(batch);
  }

  SPANATTN_HD static Piece at(const plan::Plan& plan, int number) {
    const plan::Batch& batch = plan.batch;
    const auto ends_later = [&](int n) { return first_of(batch, sequence_at(plan, n + 1)) > number; };
    const int index = batch.is_packed ? first_that(batch.packed_sequences - 1, ends_later) : number / in_a_row(batch);
    const plan::Sequence sequence = sequence_at(plan, index);
    const int own = number - first_of(batch, sequence);
    const bool exists = own >= 0 && own < ceil_div(sequence.keys.size(), kKeys);
    return {sequence, exists ? sequence.keys.slice(own * kKeys, kKeys) : plan::Interval{}};
  }

  // By plan::Sequence::index.
  SPANATTN_HD static plan::Sequence sequence_at(const plan::Plan& plan, int index) {
    const plan::Batch& batch = plan.batch;
    return batch.is_packed ? plan.unsorted_sequences[index + 1]
                           : plan::clipped(plan::padded_sequence(batch, index), batch);
  }
};

struct QuantisedKeys {
  using Tiles = KeyPieces<kRecordKeys>;
  using Chunks = KeyPieces<512>;  // that one block sums

  QuantisedKeys() = default;
  // The sums are needed only while quantising.
  QuantisedKeys(const plan::Batch& batch, int heads, const Kernel& kernel, Arena& results, Arena& scratch)
      : heads(heads),
        head_size(kernel.head_size),
        has_values(kernel.has_fp8),
        sequences(batch.is_packed ? batch.packed_sequences : batch.rows),
        tiles(Tiles::count(batch)),
        chunks(Chunks::count(batch)),
        sums(scratch.take<ChannelSums>(int64_t{heads} * chunks * head_size)) {
    const auto take = [&]<int kHeadSize>() {
      record_bytes = static_cast<int64_t>(QuantisedRecord<kHeadSize>::bytes(has_values));
      all_records = results.take<std::byte>(record_bytes * heads * tiles);
      all_statistics = results.take<ChannelStatistics<kHeadSize>>(int64_t{heads} * sequences);
    };
    head_size == 64 ? take.template operator()<64>() : take.template operator()<128>();
  }

  template <int kHeadSize>
  [[nodiscard]] SPANATTN_HD QuantisedRecord<kHeadSize>* record(int head, int tile) const {
    return reinterpret_cast<QuantisedRecord<kHeadSize>*>(all_records + (int64_t{head} * tiles + tile) * record_bytes);
  }
  template <int kHeadSize>
  [[nodiscard]] SPANATTN_HD ChannelStatistics<kHeadSize>* statistics(int head, int sequence) const {
    return static_cast<ChannelStatistics<kHeadSize>*>(all_statistics) + (int64_t{head} * sequences + sequence);
  }
  [[nodiscard]] SPANATTN_HD ChannelSums* sums_of(int head, int chunk) const {
    return sums + (int64_t{head} * chunks + chunk) * head_size;
  }

  int heads = 0;
  int head_size = 0;  // the kernel's: 64 or 128
  bool has_values = false;
  int sequences = 0;
  int tiles = 0;
  int chunks = 0;
  ChannelSums* sums = nullptr;
  int64_t record_bytes = 0;
  std::byte* all_records = nullptr;
  void* all_statistics = nullptr;
};

}  // namespace spanattn::cuda

// Writing new tokens into a cache, with rotary embedding. The host and a GPU's threads run the same functions.
#pragma once

#include <algorithm>

#include "core/dtypes.hpp"
#include "core/fault.hpp"
#include "core/stored_keys.hpp"
#include "plan/numbers.hpp"

namespace spanattn {

// Both tables are [positions, pairs], along their cells' queries and keys.
struct Rotary {
  CellTensor cos, sin;
  int positions = 0;
  bool is_interleaved = false;
  plan::Integers first_positions;            // of each sequence's new tokens; null without the embedding
  Fault::Name name = Fault::Name::kLengths;  // of first_positions

  [[nodiscard]] SPANATTN_HD Fault fault(int sequence, int tokens) const {
    if (!first_positions || tokens == 0) return {};
    const int64_t first = first_positions[sequence];
    if (first >= 0 && first <= positions - tokens) return {};
    return {Fault::Rule::kNoPosition, name, sequence, positions, first, tokens};
  }
};

// One of k, v and q, and where it goes.
struct Transfer {
  TokenTensor from, to;
  plan::Integers offsets;  // of packed sequences; without them each batch row is one
  int pairs = 0;           // that are turned
  bool is_cached = false;  // otherwise `to` has the shape of `from`
  bool shares_position = false;
  CacheScale scale;  // of an e4m3 cache
};

struct Appending {
  Transfer transfers[3];
  Pages pages;
  Rotary rotary;
  int sequences = 0;
  plan::Integers lengths;
  plan::Integers new_lengths;     // written
  FaultRecord* record = nullptr;  // null where the values have been validated

  [[nodiscard]] SPANATTN_HD int64_t rows() const {
    return transfers[0].from.vectors() + transfers[1].from.vectors() + transfers[2].from.vectors();
  }

  // A sequence's tokens, on the token axis.
  [[nodiscard]] SPANATTN_HD plan::Interval tokens_of(const Transfer& transfer, int sequence) const {
    const plan::Interval all{0, transfer.from.tokens};
    if (!transfer.offsets) return all;
    const int begin = all.at(transfer.offsets[sequence]);
    return {begin, greater(begin, all.at(transfer.offsets[sequence + 1]))};
  }

  // Of the keys' offsets and the queries', for n up to `sequences`.
  [[nodiscard]] SPANATTN_HD Fault offset_fault(int n) const {
    const Counts keys{Fault::Name::kCuSeqlens, transfers[0].from.tokens, transfers[0].offsets};
    const Counts queries{Fault::Name::kCuSeqlensQ, transfers[2].from.tokens, transfers[2].offsets};
    return keys.offset_fault(n, keys.before(n)) | queries.offset_fault(n, queries.before(n));
  }

  // All but a bad page, which the token that needs it finds.
  [[nodiscard]] SPANATTN_HD Fault sequence_fault(int sequence) const {
    const Counts so_far{Fault::Name::kLengths, pages.capacity, lengths};
    if (const Fault fault = first_slot_fault(pages, sequence) | so_far.fault_at(sequence)) return fault;
    const int keys = tokens_of(transfers[0], sequence).size();
    const int queries = tokens_of(transfers[2], sequence).size();
    const Fault room = lengths ? room_fault(Fault::Name::kKCache, pages, sequence, lengths[sequence] + keys) : Fault{};
    return room | rotary.fault(sequence, greater(keys, transfers[2].shares_position ? lesser(queries, 1) : queries));
  }

  // Each of `threads` looks at its share of the offsets. True if it recorded a fault.
  [[nodiscard]] SPANATTN_HD bool audit_offsets(int thread, int threads) const {
    if (record == nullptr || !(transfers[0].offsets || transfers[2].offsets)) return false;
    for (int n = thread; n <= sequences; n += threads) {
      if (const Fault fault = offset_fault(n)) {
        record->keep_first(fault);
        return true;
      }
    }
    return false;
  }

  // The new length counts the tokens that found no place, so that attention to them is at fault too. Under bad offsets
  // a token may have gone to any sequence, and none has a length.
  SPANATTN_HD void finish(int sequence, bool has_bad_offsets) const {
    if (record != nullptr && !has_bad_offsets) {
      if (const Fault fault = sequence_fault(sequence)) record->keep_first(fault);
    }
    if (!new_lengths) return;
    const int before = has_bad_offsets ? -1 : clamp_to(lengths[sequence], INT32_MIN, INT32_MAX);
    const int length =
        before < 0 ? before : clamp_to(int64_t{before} + tokens_of(transfers[0], sequence).size(), 0, INT32_MAX);
    void* data = const_cast<void*>(new_lengths.data);
    if (new_lengths.is_wide) {
      static_cast<int64_t*>(data)[sequence * new_lengths.stride] = length;
    } else {
      static_cast<int32_t*>(data)[sequence * new_lengths.stride] = length;
    }
  }
};

// One head of one new token. Its work comes in pieces that share no element, so q may be turned in place.
class AppendedRow {
 public:
  SPANATTN_HD AppendedRow(const Appending& appending, int64_t row) : rotary_(appending.rotary) {
    const Transfer* transfer = appending.transfers;
    for (; row >= transfer->from.vectors(); ++transfer) row -= transfer->from.vectors();
    transfer_ = transfer;
    const TokenTensor& from = transfer->from;
    const auto flat_token = static_cast<int>(row / from.heads);
    const auto head = static_cast<int>(row - int64_t{flat_token} * from.heads);
    const int batch = flat_token / from.tokens;
    const int token = flat_token % from.tokens;
    from_ = from.offset(batch, token, head);

    const int sequence = transfer->offsets ? packed_sequence(transfer->offsets, appending.sequences, token) : batch;
    const plan::Interval tokens =
        sequence < appending.sequences ? appending.tokens_of(*transfer, sequence) : plan::Interval{};
    const int index = token - tokens.begin;
    const bool is_valid = index >= 0 && token < tokens.end;
    if (is_valid) {
      pairs_ = transfer->pairs;
      find_position(sequence, transfer->shares_position ? 0 : index);
    }
    if (!transfer->is_cached) {
      to_ = transfer->to.offset(batch, token, head);
      size_ = from.size;
    } else if (is_valid) {
      find_slot(appending, sequence, index, head);
      scale_ = transfer->scale.at(sequence, head);
    }
  }

  // The first pieces turn `width` pairs each, and the others copy `width` elements. None if the token has no place.
  [[nodiscard]] SPANATTN_HD int pieces(int width) const { return (size_ - pairs_) / width; }

  // A width above 1 needs is_aligned().
  template <class Number, int kWidth>
  SPANATTN_HD void write(int piece) const {
    using Numbers = Pack<Number, kWidth>;
    const auto read = [&](int column) {
      return *reinterpret_cast<const Numbers*>(element<Number>(transfer_->from, from_, column));
    };
    const auto store = [&](int column, const Numbers& numbers) {
      if (transfer_->to.dtype == SPANATTN_FLOAT8_E4M3FN) return store_narrowed(column, numbers);
      *reinterpret_cast<Numbers*>(element<Number>(transfer_->to, to_, column)) = numbers;
    };
    const int pair = piece * kWidth;
    if (pair >= pairs_) return store(pair + pairs_, read(pair + pairs_));

    const int first = rotary_.is_interleaved ? 2 * pair : pair;
    const int second = first + (rotary_.is_interleaved ? kWidth : pairs_);
    Numbers both[2] = {read(first), read(second)};
    const Pack<float, kWidth> cos = angles<kWidth>(rotary_.cos, pair);
    const Pack<float, kWidth> sin = angles<kWidth>(rotary_.sin, pair);
    const auto at = [&](int index) -> Number& { return both[index / kWidth].values[index % kWidth]; };
    SPANATTN_UNROLL
    for (int n = 0; n < kWidth; ++n) {
      if (rotary_.is_interleaved) {
        turn(at(2 * n), at(2 * n + 1), cos.values[n], sin.values[n]);
      } else {
        turn(at(n), at(kWidth + n), cos.values[n], sin.values[n]);
      }
    }
    store(first, both[0]);
    store(second, both[1]);
  }

 private:
  template <class Number, int kWidth>
  struct alignas(lesser<size_t>(kWidth * sizeof(Number), 16)) Pack {
    Number values[kWidth];
  };

  template <class Number>
  SPANATTN_HD static Number* element(const TokenTensor& tensor, int64_t offset, int column) {
    return static_cast<Number*>(tensor.data) + (offset + column * tensor.element_stride);
  }

  template <class Number, int kWidth>
  SPANATTN_HD void store_narrowed(int column, const Pack<Number, kWidth>& numbers) const {
    Pack<E4m3, kWidth> bytes;
    SPANATTN_UNROLL
    for (int n = 0; n < kWidth; ++n) {
      const auto value = static_cast<float>(numbers.values[n]);
      bytes.values[n] = rounded<E4m3>(value == 0 ? value : value / scale_);  // all zeros may have a scale of 0
    }
    *reinterpret_cast<Pack<E4m3, kWidth>*>(element<E4m3>(transfer_->to, to_, column)) = bytes;
  }

  template <class Number>
  SPANATTN_HD static void turn(Number& first, Number& second, float cos, float sin) {
    const auto x = static_cast<float>(first);
    const auto y = static_cast<float>(second);
    first = rounded<Number>(x * cos - y * sin);
    second = rounded<Number>(x * sin + y * cos);
  }

  template <int kWidth>
  [[nodiscard]] SPANATTN_HD Pack<float, kWidth> angles(const CellTensor& table, int pair) const {
    return with_floats(table.data, table.dtype, [&](const auto* values) {
      Pack<float, kWidth> pack;
      SPANATTN_UNROLL
      for (int n = 0; n < kWidth; ++n)
        pack.values[n] = position_ < 0 ? NAN : static_cast<float>(values[table.offset(0, 0, position_, pair + n)]);
      return pack;
    });
  }

  // The last that begins at or before the token, or else the first.
  SPANATTN_HD static int packed_sequence(const plan::Integers& offsets, int sequences, int token) {
    return first_that(sequences - 1, [&](int n) { return offsets[n + 1] > token; });
  }

  SPANATTN_HD void find_position(int sequence, int index) {
    if (!rotary_.first_positions) return;
    const int64_t first = rotary_.first_positions[sequence];
    if (first >= 0 && first < rotary_.positions - index) position_ = static_cast<int>(first) + index;
  }

  // Nothing is clamped: that would overwrite another token.
  SPANATTN_HD void find_slot(const Appending& appending, int sequence, int index, int head) {
    const Pages& pages = appending.pages;
    const int64_t first = pages.first_slots ? pages.first_slots[sequence] : 0;
    const int64_t length = appending.lengths[sequence];
    if (first < 0 || length < 0 || first > pages.capacity || length >= pages.capacity - first - index) return;
    const auto slot = static_cast<int>(first + length) + index;
    const int column = pages.size.divide(slot);
    if (const Fault fault = page_fault(Fault::Name::kKCache, pages, sequence, column)) {
      if (appending.record != nullptr && head == 0) appending.record->keep_first(fault);
      return;
    }
    const auto page = static_cast<int>(pages.entry(sequence, column));
    to_ = transfer_->to.offset(page, slot - column * pages.size.value(), head);
    size_ = transfer_->from.size;
  }

  const Rotary& rotary_;
  const Transfer* transfer_;
  int64_t from_ = 0;
  int64_t to_ = 0;
  int size_ = 0;
  int pairs_ = 0;
  float scale_ = 1;
  int position_ = -1;  // a token whose position the tables lack turns into NaN
};

inline constexpr int kAppendedWidth = 8;  // 16 bytes of a 16-bit dtype

// Whether every piece of kAppendedWidth elements lies side by side, at a multiple of 16 bytes.
inline bool is_aligned(const Appending& appending) {
  const auto fits = [](const TokenTensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.element_stride == 1 &&
           (tensor.size | tensor.batch_stride | tensor.token_stride | tensor.head_stride) % kAppendedWidth == 0;
  };
  return std::ranges::all_of(appending.transfers, [&](const Transfer& transfer) {
    return transfer.from.vectors() == 0 ||
           (fits(transfer.from) && fits(transfer.to) && transfer.pairs % kAppendedWidth == 0);
  });
}

// Calls `visit` with a value of the tokens' type.
template <class Visit>
void with_appended_type(const Appending& appending, const Visit& visit) {
  const int dtype = appending.transfers[0].from.dtype;
  if (dtype == SPANATTN_BFLOAT16) return visit(Bfloat16{});
  if (dtype == SPANATTN_FLOAT16) return visit(Float16{});
  if (dtype == SPANATTN_FLOAT32) return visit(float{});
  refuse_dtype(dtype);
}

}  // namespace spanattn

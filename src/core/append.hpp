// Writing new tokens into a cache, with rotary embedding. The host and a GPU's threads run the same functions.
#pragma once

#include <algorithm>

#include "core/problem.hpp"
#include "plan/numbers.hpp"

namespace spanattn {

// Both tables are [positions, pairs], along their cells' queries and keys.
struct Rotary {
  CellTensor cos, sin;
  int positions = 0;
  bool is_interleaved = false;
  plan::Integers first_positions;  // of each sequence's new tokens; null without the embedding
};

// One of k, v and q, and where it goes.
struct Transfer {
  TokenTensor from, to;
  plan::Integers offsets;  // of packed sequences; without them each batch row is one
  int pairs = 0;           // that are turned
  bool is_cached = false;  // otherwise `to` has the shape of `from`
  bool shares_position = false;
};

struct Appending {
  Transfer transfers[3];
  Pages pages;
  Rotary rotary;
  int sequences = 0;
  plan::Integers lengths;
  plan::Integers new_lengths;  // written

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

  SPANATTN_HD void write_new_length(int sequence) const {
    const int room = pages.capacity - pages.first_slot(sequence);
    const int64_t before = clamp_to(lengths[sequence], 0, room);
    const int length = clamp_to(before + tokens_of(transfers[0], sequence).size(), 0, room);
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
    const bool is_valid =
        index >= 0 && token < tokens.end && find_position(sequence, transfer->shares_position ? 0 : index);
    if (is_valid) pairs_ = transfer->pairs;
    if (!transfer->is_cached) {
      to_ = transfer->to.offset(batch, token, head);
      size_ = from.size;
    } else if (is_valid) {
      find_slot(appending, sequence, index, head);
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
  struct alignas(kWidth > 1 ? 16 : alignof(Number)) Pack {
    Number values[kWidth];
  };

  template <class Number>
  SPANATTN_HD static Number* element(const TokenTensor& tensor, int64_t offset, int column) {
    return static_cast<Number*>(tensor.data) + (offset + column * tensor.element_stride);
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
        pack.values[n] = static_cast<float>(values[table.offset(0, 0, position_, pair + n)]);
      return pack;
    });
  }

  // The last that begins at or before the token, or else the first.
  SPANATTN_HD static int packed_sequence(const plan::Integers& offsets, int sequences, int token) {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (offsets[middle] <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // False if the tables lack it.
  SPANATTN_HD bool find_position(int sequence, int index) {
    if (!rotary_.first_positions) return true;
    const int64_t first = rotary_.first_positions[sequence];
    if (first < 0 || first >= rotary_.positions - index) return false;
    position_ = static_cast<int>(first) + index;
    return true;
  }

  // Nothing is clamped: that would overwrite another token.
  SPANATTN_HD void find_slot(const Appending& appending, int sequence, int index, int head) {
    const Pages& pages = appending.pages;
    const int64_t first = pages.first_slots ? pages.first_slots[sequence] : 0;
    const int64_t length = appending.lengths[sequence];
    if (first < 0 || length < 0 || first > pages.capacity || length >= pages.capacity - first - index) return;
    const auto slot = static_cast<int>(first + length) + index;
    const int column = pages.size.divide(slot);
    const int64_t page = pages.entry(sequence, column);
    if (page < 0 || page >= pages.count) return;
    to_ = transfer_->to.offset(static_cast<int>(page), slot - column * pages.size.value(), head);
    size_ = transfer_->from.size;
  }

  const Rotary& rotary_;
  const Transfer* transfer_;
  int64_t from_ = 0;
  int64_t to_ = 0;
  int size_ = 0;
  int pairs_ = 0;
  int position_ = 0;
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
  return visit(float{});
}

}  // namespace spanattn

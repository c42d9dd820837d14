// Reading a BITS term: a map of regions, a region's squares, and a square's cells. Any entry is safe to follow.
#pragma once

#include "plan/geometry.hpp"

namespace spanattn::plan {

class BitTree {
 public:
  static constexpr int kSide = SPANATTN_BITS_SQUARE;
  static constexpr int kSquaresASide = SPANATTN_BITS_REGION / kSide;
  static constexpr int kRowWords = kSide / 32;
  static constexpr int kRecordWords = kSquaresASide * kSquaresASide;
  static constexpr int32_t kFull = -1;
  static_assert(kRecordWords == 2 * kSide * kRowWords);

  SPANATTN_HD BitTree(const Leaf& leaf, int batch, int head) : leaf_(leaf), plane_(leaf.blocks.row(batch, head, 0)) {}

  [[nodiscard]] SPANATTN_HD bool is_record(int32_t entry) const {
    const auto index = static_cast<uint32_t>(entry);  // a negative one is then too large
    return index < leaf_.record_count;
  }

  // These three count along the whole problem's token axes.
  [[nodiscard]] SPANATTN_HD int32_t region_at(uint32_t query, uint32_t key) const {
    return *reinterpret_cast<const int32_t*>(plane_ + query / SPANATTN_BITS_REGION * leaf_.blocks.query_stride +
                                             key / SPANATTN_BITS_REGION * leaf_.blocks.key_stride);
  }

  [[nodiscard]] SPANATTN_HD int32_t square_at(uint32_t query, uint32_t key) const {
    const int32_t region = region_at(query, key);
    if (!is_record(region)) return region;
    const uint32_t row = query / kSide % kSquaresASide;
    const uint32_t column = key / kSide % kSquaresASide;
    return record(region)[leaf_.is_transposed ? column * kSquaresASide + row : row * kSquaresASide + column];
  }

  // The 32 cells that hold `key`.
  [[nodiscard]] SPANATTN_HD uint32_t word_of(int32_t square, uint32_t query, uint32_t key) const {
    if (!is_record(square)) return square == kFull ? ~0U : 0;
    return record(square)[((leaf_.is_transposed ? kRowWords : 0) + key / 32 % kRowWords) * kSide + query % kSide];
  }

  // Calls `take(column, cells)` for each 32 columns of a row that has `keys`, at most kSide of them, from its column
  // `first` on. Both arguments count along the call's axes. The cells of other columns are arbitrary.
  template <bool kIsFrugal = false, class Take>
  SPANATTN_HD void read_row(int query, Interval keys, int first, const Take& take) const {
    const uint32_t row = leaf_.blocks.first_query + query;
    const uint32_t begin = leaf_.blocks.first_key + keys.begin;
    const uint32_t last = begin + keys.size() - 1;
    // Most tiles lie in one square, whose words can then be on their way together.
    if (!kIsFrugal && first == 0 && begin % 32 == 0 && begin / kSide == last / kSide) {
      const int32_t square = square_at(row, begin);
      SPANATTN_UNROLL
      for (int column = 0; column < kSide; column += 32) take(column, word_of(square, row, begin + column));
      return;
    }
    uint32_t low = 0;
    SPANATTN_NO_UNROLL
    for (int column = -32; column < first + keys.size(); column += 32) {
      const uint32_t key = begin + greater(0, lesser(column + 32 - first, keys.size() - 1));
      const uint32_t high = word_of(square_at(row, key), row, key);
      if (column >= 0) take(column, static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (begin - first) % 32));
      low = high;
    }
  }

 private:
  [[nodiscard]] SPANATTN_HD const int32_t* record(int32_t entry) const {
    return leaf_.records + int64_t{entry} * kRecordWords;
  }

  const Leaf& leaf_;
  const uint8_t* plane_;
};

}  // namespace spanattn::plan

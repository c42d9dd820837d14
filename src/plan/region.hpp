// The one shape that masks are made of: a rectangle of cells cut by two diagonals.
#pragma once

#include "plan/host_device.hpp"

namespace spanattn::plan {

inline constexpr int kMaxTokens = INT32_MAX;

// Half-open; empty whenever end <= begin.
struct Interval {
  int begin = 0;
  int end = 0;

  [[nodiscard]] SPANATTN_HD bool empty() const { return end <= begin; }
  [[nodiscard]] SPANATTN_HD int size() const { return empty() ? 0 : end - begin; }
  [[nodiscard]] SPANATTN_HD bool overlaps(Interval other) const { return !(*this & other).empty(); }
  [[nodiscard]] SPANATTN_HD bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }

  // At most `count` elements, starting `offset` in.
  [[nodiscard]] SPANATTN_HD Interval slice(int offset, int count) const {
    const int first = begin + lesser(offset, end - begin);
    return {first, first + lesser(count, end - first)};
  }

  // The point `offset` in, or the nearer end.
  [[nodiscard]] SPANATTN_HD int at(int64_t offset) const { return begin + clamp_to(offset, 0, end - begin); }

  // Unlike an intersection, it lies between 0 and `count` even if it is empty.
  [[nodiscard]] SPANATTN_HD Interval clipped(int count) const {
    return {clamp_to(begin, 0, count), clamp_to(end, 0, count)};
  }

  SPANATTN_HD Interval operator&(Interval other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }

  // The smallest interval that holds both.
  SPANATTN_HD Interval operator|(Interval other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
};

// The cells (i, j) of queries x keys with lower <= j - i <= upper, all counted along the tensors' token axes.
struct Region {
  Interval queries;
  Interval keys;
  int lower = -kMaxTokens;
  int upper = kMaxTokens;

  // The keys that at least one of `rows` sees.
  [[nodiscard]] SPANATTN_HD Interval touched_keys(Interval rows) const {
    const Interval own = rows & queries;
    return own.empty() || upper < lower ? Interval{} : between_diagonals(own.begin, own.end - 1);
  }

  // The keys that all of `rows` see.
  [[nodiscard]] SPANATTN_HD Interval full_keys(Interval rows) const {
    return queries.contains(rows) ? between_diagonals(rows.end - 1, rows.begin) : Interval{};
  }

  [[nodiscard]] SPANATTN_HD Region transposed() const { return {keys, queries, -upper, -lower}; }

 private:
  [[nodiscard]] SPANATTN_HD Interval between_diagonals(int64_t left_row, int64_t right_row) const {
    return {clamp_to(left_row + lower, keys.begin, keys.end), clamp_to(right_row + upper + 1, keys.begin, keys.end)};
  }
};

struct TileShape {
  int queries = 0;
  int keys = 0;

  bool operator==(const TileShape&) const = default;
};

// A sequence's keys cut into tiles, which start at its first key. The last may be short.
struct KeyTiles {
  Interval keys;
  int width = 0;

  [[nodiscard]] SPANATTN_HD int count() const { return ceil_div(keys.size(), width); }
  [[nodiscard]] SPANATTN_HD Interval keys_of(int tile) const { return keys.slice(tile * width, width); }
  [[nodiscard]] SPANATTN_HD Interval keys_of(Interval tiles) const {
    return {keys_of(tiles.begin).begin, keys_of(tiles.end - 1).end};
  }

  [[nodiscard]] SPANATTN_HD Interval touching(Interval range) const {
    const Interval own = range & keys;
    if (own.empty()) return {};
    return {(own.begin - keys.begin) / width, ceil_div(own.end - keys.begin, width)};
  }

  [[nodiscard]] SPANATTN_HD Interval inside(Interval range) const {
    const Interval own = range & keys;
    if (own.empty()) return {};
    return {ceil_div(own.begin - keys.begin, width), own.end == keys.end ? count() : (own.end - keys.begin) / width};
  }
};

}  // namespace spanattn::plan

#include "plan/fit.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>
#include <vector>

#include "plan/bit_tree.hpp"

namespace spanattn::plan {
namespace {

constexpr int kSide = BitTree::kSide;

// Some visible cells: how many, and the lowest and highest of their j - i.
struct Hull {
  int64_t cells = 0;
  int64_t lower = kMaxTokens;
  int64_t upper = -kMaxTokens;

  [[nodiscard]] bool holds(const Hull& other, int64_t shift) const {
    return lower <= other.lower + shift && other.upper + shift <= upper;
  }

  void add(const Hull& other, int64_t shift) {
    if (other.cells == 0) return;
    cells += other.cells;
    lower = std::min(lower, other.lower + shift);
    upper = std::max(upper, other.upper + shift);
  }
};

struct Square {
  Hull hull;
  std::array<Interval, kSide> rows;  // from a row's first visible cell to its last

  Square(const BitTree& tree, int32_t entry) {
    for (int row = 0; row < kSide; ++row) {
      int64_t cells = 0;
      for (int column = 0; column < kSide; column += 32) {
        const uint32_t word = tree.word_of(entry, row, column);
        if (word == 0) continue;
        cells += std::popcount(word);
        rows[row] = rows[row] | Interval{column + std::countr_zero(word), column + 32 - std::countl_zero(word)};
      }
      hull.add({cells, rows[row].begin, rows[row].end - 1}, -row);
    }
  }
};

class Fitter {
 public:
  Fitter(const Leaf& leaf, spanattn_extent extent)
      : leaf_(leaf), queries_(static_cast<int>(extent.queries)), keys_(static_cast<int>(extent.keys)) {}

  // A band or documents have two edges that never turn back, and each crosses only so many squares.
  bool may_be_plain(int batch) {
    int64_t room = 2 * (int64_t{ceil_div(queries_, kSide)} + ceil_div(keys_, kSide));
    for_each_piece(batch, 0, [&](Interval, Interval, int32_t entry) { room -= entry == BitTree::kFull ? 0 : 1; });
    return room >= 0;
  }

  void add_to(Hull& hull, int batch, int head, bool counts_cells) {
    for_each_piece(batch, head, [&](Interval rows, Interval columns, int32_t entry) {
      const Hull whole{int64_t{rows.size()} * columns.size(), 1 - rows.size(), columns.size() - 1};
      const int shift = columns.begin - rows.begin;
      if (!counts_cells && hull.holds(whole, shift)) return;
      hull.add(entry == BitTree::kFull ? whole : square_of(entry).hull, shift);
    });
  }

  // Cuts the tokens wherever no visible cell has its query on one side and its key on the other.
  std::vector<Interval> documents(int batch) {
    std::vector<int> reach(queries_);
    const auto join = [&](Interval tokens) { reach[tokens.begin] = std::max(reach[tokens.begin], tokens.end); };
    for_each_piece(batch, 0, [&](Interval rows, Interval columns, int32_t entry) {
      if (entry == BitTree::kFull) return join(rows | columns);
      const Square& square = square_of(entry);
      for (int row = 0; row < rows.size(); ++row) {
        const Interval own = square.rows[row];
        if (!own.empty()) join(rows.slice(row, 1) | columns.slice(own.begin, own.size()));
      }
    });
    std::vector<Interval> found;
    for (int token = 0; token < queries_; ++token) {
      if (found.empty() || found.back().end <= token) found.push_back({token, token + 1});
      found.back().end = std::max(found.back().end, reach[token]);
    }
    return found;
  }

 private:
  const Square& square_of(int32_t entry) {
    return squares_.try_emplace(entry, BitTree(leaf_, 0, 0), entry).first->second;
  }

  // Visits the full regions and runs of squares, and the partial squares.
  template <class Visit>
  void for_each_piece(int batch, int head, const Visit& visit) {
    const BitTree tree(leaf_, batch, head);
    for_each_region([&](Interval rows, Interval columns) {
      const int32_t region = tree.region_at(rows.begin, columns.begin);
      if (region == BitTree::kFull) visit(rows, columns, region);
      if (!tree.is_record(region)) return;
      const KeyTiles down{rows, kSide};
      const KeyTiles across{columns, kSide};
      for (int row = 0; row < down.count(); ++row) {
        const int32_t* entries =
            leaf_.records + int64_t{region} * BitTree::kRecordWords + int64_t{row} * BitTree::kSquaresASide;
        for (int column = 0, end = 0, count = across.count(); column < count; column = end) {
          const int32_t entry = entries[column];
          const bool is_partial = tree.is_record(entry);
          for (end = column + 1; !is_partial && end < count && entries[end] == entry;) ++end;
          if (is_partial || entry == BitTree::kFull) visit(down.keys_of(row), across.keys_of({column, end}), entry);
        }
      }
    });
  }

  template <class Visit>
  void for_each_region(const Visit& visit) const {
    const KeyTiles down{{0, queries_}, SPANATTN_BITS_REGION};
    const KeyTiles across{{0, keys_}, SPANATTN_BITS_REGION};
    for (int row = 0; row < down.count(); ++row) {
      for (int column = 0; column < across.count(); ++column) visit(down.keys_of(row), across.keys_of(column));
    }
  }

  const Leaf& leaf_;
  int queries_;
  int keys_;
  std::unordered_map<int32_t, Square> squares_;
};

int64_t cells_in_band(const Hull& hull, Interval queries, Interval keys) {
  const Region band{queries, keys, static_cast<int>(hull.lower), static_cast<int>(hull.upper)};
  int64_t cells = 0;
  for (int query = queries.begin; query < queries.end; ++query) cells += band.full_keys({query, query + 1}).size();
  return cells;
}

}  // namespace

// Each candidate holds every visible cell by construction, so it is exact if it has no more cells than those.
void fit_bits(const Leaf& leaf, spanattn_extent extent, spanattn_fit& fit) {
  Fitter fitter(leaf, extent);
  bool may_be_plain = extent.heads == 1;
  for (int batch = 0; batch < extent.batch; ++batch) may_be_plain = may_be_plain && fitter.may_be_plain(batch);
  Hull hull;
  for (int batch = 0; batch < extent.batch; ++batch) {
    for (int head = 0; head < extent.heads; ++head) fitter.add_to(hull, batch, head, may_be_plain);
  }
  const auto choose = [&](spanattn_term_kind kind, int64_t queries, int64_t keys) {
    fit.kind = kind;
    fit.lower = hull.cells == 0 || hull.lower <= 1 - queries ? INT64_MIN : hull.lower;
    fit.upper = hull.cells == 0 || hull.upper >= keys - 1 ? INT64_MAX : hull.upper;
  };
  choose(SPANATTN_BITS, extent.queries, extent.keys);
  if (hull.cells == 0 || !may_be_plain) return;
  const Interval queries{0, static_cast<int>(extent.queries)};
  if (extent.batch == 1 && hull.cells == cells_in_band(hull, queries, {0, static_cast<int>(extent.keys)}))
    return choose(SPANATTN_BAND, extent.queries, extent.keys);
  if (extent.queries != extent.keys) return;

  int64_t cells = 0;
  int longest = 0;
  for (int batch = 0; batch < extent.batch; ++batch) {
    for (const Interval document : fitter.documents(batch)) {
      cells += cells_in_band(hull, document, document);
      longest = std::max(longest, document.size());
      std::fill_n(fit.ids + batch * extent.queries + document.begin, document.size(), document.begin);
    }
  }
  if (cells == hull.cells) choose(SPANATTN_DOCUMENTS, longest, longest);
}

}  // namespace spanattn::plan

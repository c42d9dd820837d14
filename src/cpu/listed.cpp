#include "cpu/listed.hpp"

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "cpu/float_vectors.hpp"
#include "cpu/key_reader.hpp"
#include "cpu/levels.hpp"
#include "cpu/threads.hpp"

namespace spanattn::cpu {
namespace {

// What one query lists for one key head.
class QueryList {
 public:
  // `index` counts through batch rows, key heads and queries.
  QueryList(const Problem& problem, size_t index)
      : batch(static_cast<int>(index / problem.q.tokens / problem.k.heads)),
        key_head(static_cast<int>(index / problem.q.tokens % problem.k.heads)),
        query(static_cast<int>(index % problem.q.tokens)),
        heads(plan::Interval{0, problem.q.heads}.slice(key_head * group_of(problem), group_of(problem))),
        own(problem.geometry.batch, problem.geometry.band, batch, query),
        listing_(problem.listing) {}

  static size_t count(const Problem& problem) {
    return size_t{1} * problem.q.batch * problem.k.heads * problem.q.tokens;
  }

  template <class Visit>
  void for_each_key(plan::Interval among, const Visit& visit) const {
    const int64_t start = listing_.start_of(batch, query, key_head);
    const plan::Interval seen = own.seen & among;
    for (int n = 0; n < listing_.length && !seen.empty(); ++n) {
      if (const int key = listing_.key_at(start, n, seen); key != Listing::kUnused) visit(key);
    }
  }

  [[nodiscard]] Rows rows_from(int first_head) const {
    return {own.sequence, {query, query + 1}, heads.slice(first_head, kTileRows)};
  }

  int batch, key_head, query;
  plan::Interval heads;
  ListingQuery own;

 private:
  static int group_of(const Problem& problem) { return problem.q.heads / problem.k.heads; }

  const Listing& listing_;
};

// The cells of one list at a time.
class ListedCells {
 public:
  ListedCells(const Problem& problem, const QuerySums& sums)
      : kernel_(current_level().kernels_for(problem.q.dtype).new_listed(problem, sums)) {}

  // Calls `begin(heads)` for each run of heads, and then `visit(key, cells)` with a cell for each of them.
  template <class Begin, class Visit>
  void for_each(const QueryList& list, plan::Interval among, const Begin& begin, const Visit& visit) {
    keys_.clear();
    list.for_each_key(among, [&](int key) { keys_.push_back(key); });
    const plan::KeyTiles tiles{{0, static_cast<int>(keys_.size())}, kTileColumns};
    for (int first = 0; first < list.heads.size() && !keys_.empty(); first += kTileRows) {
      const Rows rows = list.rows_from(first);
      const size_t heads = rows.heads.size();
      cells_.resize(kTileColumns * heads);
      kernel_->begin(rows);
      begin(rows.heads);
      for (int tile = 0; tile < tiles.count(); ++tile) {
        const plan::Interval own = tiles.keys_of(tile);
        kernel_->differentiate(&keys_[own.begin], own.size(), cells_.data());
        for (int n = 0; n < own.size(); ++n) visit(keys_[own.begin + n], std::span(cells_).subspan(n * heads, heads));
      }
    }
  }

 private:
  std::unique_ptr<ListedKernel> kernel_;
  std::vector<int> keys_;
  std::vector<ListedCell> cells_;
};

void add_scaled(float* __restrict sums, const float* values, float factor, int size) {
#pragma GCC unroll 4
  for (int n = 0; n < size; ++n) sums[n] += factor * values[n];
}

// A thread owns a stretch of keys, and looks for them in all the lists. So each key's sums have one order.
void sum_keys_gradients(const Problem& problem, const QuerySums& sums) {
  constexpr int kLongestStretch = 1 << 15;
  const TokenTensor& k = problem.k;
  const plan::KeyTiles stretches{{0, k.tokens},
                                 clamp_to(ceil_div(k.tokens, 2 * thread_count(problem)), 1, kLongestStretch)};
  const int pitch = k.size + problem.v.size;
  share_jobs(problem, size_t{1} * k.batch * k.heads * stretches.count(), [&](Tickets& tickets) {
    ListedCells cells(problem, sums);
    std::vector<float> own;
    std::vector<float> rows;  // each head's q and dout, as dk and dv lie in `own`
    const auto row_of = [&](ptrdiff_t n) { return rows.data() + n * pitch; };
    while (const std::optional ticket = tickets.take()) {
      const plan::Interval keys = stretches.keys_of(static_cast<int>(*ticket % stretches.count()));
      const size_t flat_head = *ticket / stretches.count();
      const auto dk_of = [&](int key) { return own.data() + ptrdiff_t{key - keys.begin} * pitch; };
      own.assign(size_t{1} * keys.size() * pitch, 0);
      for (int query = 0; query < problem.q.tokens; ++query) {
        const QueryList list(problem, flat_head * problem.q.tokens + query);
        const auto read_rows = [&](plan::Interval heads) {
          rows.resize(size_t{1} * heads.size() * pitch);
          for (int n = 0; n < heads.size(); ++n) {
            read_vector(problem.q, {list.batch, query}, heads.begin + n, row_of(n));
            read_vector(problem.dout, {list.batch, query}, heads.begin + n, row_of(n) + k.size);
          }
        };
        cells.for_each(list, keys, read_rows, [&](int key, std::span<const ListedCell> by_head) {
          for (int n = 0; n < std::ssize(by_head); ++n) {
            add_scaled(dk_of(key), row_of(n), by_head[n].dscore, k.size);
            add_scaled(dk_of(key) + k.size, row_of(n) + k.size, by_head[n].weight, problem.v.size);
          }
        });
      }
      const auto head = static_cast<int>(flat_head % k.heads);
      for (Pages::Place at{static_cast<int>(flat_head / k.heads), keys.begin}; at.token < keys.end; ++at.token) {
        write_vector(dk_of(at.token), problem.scale.with_sign(), problem.accumulates, problem.dk, at, head);
        write_vector(dk_of(at.token) + k.size, 1, problem.accumulates, problem.dv, at, head);
      }
    }
  });
}

}  // namespace

void listed_forward(const Problem& problem) {
  share_jobs(problem, QueryList::count(problem), [&](Tickets& tickets) {
    KeyReader keys(problem);
    std::vector<Pages::Place> places;
    while (const std::optional ticket = tickets.take()) {
      const QueryList list(problem, *ticket);
      const plan::Sequence& sequence = list.own.sequence;
      const Pages& pages = problem.pages;
      places.clear();
      list.for_each_key(sequence.keys, [&](int key) {
        places.push_back(pages ? pages.place(sequence.index, pages.slot_of(sequence, key))
                               : Pages::Place{list.batch, key});
      });
      const plan::KeyTiles tiles{{0, static_cast<int>(places.size())}, kTileColumns};
      for (int first = 0; first < list.heads.size(); first += kTileRows) {
        const Rows rows = list.rows_from(first);
        keys.member(0).begin(rows);
        for (int n = 0; n < tiles.count(); ++n) {
          const plan::Interval own = tiles.keys_of(n);
          const Tile tile{.columns = own,
                          .next_columns = tiles.keys_of(n + 1),
                          .places = places.data() + own.begin,
                          .next_places = places.data() + own.end};
          keys.pack(0, rows, tile, 1);
          keys.member(0).attend(tile);
        }
        keys.member(0).finish();
      }
    }
  });
}

void listed_gradients(const Problem& problem, const QuerySums& sums) {
  share_jobs(problem, QueryList::count(problem), [&](Tickets& tickets) {
    ListedCells cells(problem, sums);
    std::array<float, kMaxHeadSize> k{};
    while (const std::optional ticket = tickets.take()) {
      const QueryList list(problem, *ticket);
      int first_head = 0;
      const auto note_heads = [&](plan::Interval heads) { first_head = heads.begin; };
      cells.for_each(list, {0, problem.k.tokens}, note_heads, [&](int key, std::span<const ListedCell> by_head) {
        read_vector(problem.k, {list.batch, key}, list.key_head, k.data());
        for (int n = 0; n < std::ssize(by_head); ++n) {
          float* dq = sums.dq_of(problem, list.batch, first_head + n, list.query);
          add_scaled(dq, k.data(), by_head[n].dscore, problem.q.size);
        }
      });
    }
  });
  sum_keys_gradients(problem, sums);
}

}  // namespace spanattn::cpu

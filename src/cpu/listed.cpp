#include "cpu/listed.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "cpu/float_vectors.hpp"
#include "cpu/key_reader.hpp"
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
      : problem_(problem),
        sums_(sums),
        queries_(size_t{1} * problem.q.heads / problem.k.heads * problem.q.size),
        douts_(size_t{1} * problem.q.heads / problem.k.heads * problem.v.size) {}

  struct Cell {
    int key;
    int64_t row;  // of the QuerySums
    float weight, dscore;
    const float *q, *k, *dout;
  };

  template <class Visit>
  void for_each(const QueryList& list, plan::Interval among, const Visit& visit) {
    const Problem& problem = problem_;
    const auto q_of = [&](ptrdiff_t n) { return queries_.data() + n * problem.q.size; };
    const auto dout_of = [&](ptrdiff_t n) { return douts_.data() + n * problem.v.size; };
    bool has_rows = false;
    list.for_each_key(among, [&](int key) {
      for (int n = 0; n < list.heads.size() && !has_rows; ++n) {
        read_vector(problem.q, {list.batch, list.query}, list.heads.begin + n, q_of(n));
        read_vector(problem.dout, {list.batch, list.query}, list.heads.begin + n, dout_of(n));
      }
      has_rows = true;
      read_vector(problem.k, {list.batch, key}, list.key_head, key_.data());
      read_vector(problem.v, {list.batch, key}, list.key_head, value_.data());
      for (int n = 0; n < list.heads.size(); ++n) {
        const int64_t row =
            (int64_t{list.batch} * problem.q.heads + list.heads.begin + n) * problem.q.tokens + list.query;
        Cell cell{.key = key, .row = row, .q = q_of(n), .k = key_.data(), .dout = dout_of(n)};
        differentiate(cell);
        visit(cell);
      }
    });
  }

 private:
  static float dot(const float* left, const float* right, int size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int n = 0; n < size; ++n) sum += left[n] * right[n];
    return sum;
  }

  void differentiate(Cell& cell) const {
    float score = dot(cell.q, cell.k, problem_.q.size) * problem_.scale.with_sign();
    float slope = 1;
    if (const float softcap = problem_.options.softcap; softcap > 0) {
      const float tanh = std::tanh(score / softcap);
      score = tanh * softcap;
      slope = 1 - tanh * tanh;
    }
    const QueryStatistics query = sums_.statistics[cell.row];
    cell.weight = std::exp2(std::min((score - query.peak) * std::numbers::log2e_v<float> - query.log2_total, 0.0F));
    cell.dscore = cell.weight * (dot(cell.dout, value_.data(), problem_.v.size) - query.delta) * slope;
  }

  const Problem& problem_;
  const QuerySums& sums_;
  std::vector<float> queries_, douts_;
  std::array<float, kMaxHeadSize> key_{}, value_{};
};

void add_scaled(float* sums, const float* values, float factor, int size) {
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
    while (const std::optional ticket = tickets.take()) {
      const plan::Interval keys = stretches.keys_of(static_cast<int>(*ticket % stretches.count()));
      const size_t flat_head = *ticket / stretches.count();
      const auto dk_of = [&](int key) { return own.data() + ptrdiff_t{key - keys.begin} * pitch; };
      own.assign(size_t{1} * keys.size() * pitch, 0);
      for (int query = 0; query < problem.q.tokens; ++query) {
        cells.for_each({problem, flat_head * problem.q.tokens + query}, keys, [&](const ListedCells::Cell& cell) {
          add_scaled(dk_of(cell.key), cell.q, cell.dscore, k.size);
          add_scaled(dk_of(cell.key) + k.size, cell.dout, cell.weight, problem.v.size);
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
        const Rows rows{sequence, {list.query, list.query + 1}, list.heads.slice(first, kTileRows)};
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
    while (const std::optional ticket = tickets.take()) {
      cells.for_each({problem, *ticket}, {0, problem.k.tokens}, [&](const ListedCells::Cell& cell) {
        add_scaled(sums.dq + cell.row * sums.dq_pitch, cell.k, cell.dscore, problem.q.size);
      });
    }
  });
  sum_keys_gradients(problem, sums);
}

}  // namespace spanattn::cpu

// The keys that each query lists. The host and a GPU's threads run the same functions.
#pragma once

#include "core/fault.hpp"
#include "plan/segments.hpp"

namespace spanattn {

// A SPANATTN_INDICES term. A stride is zero along an axis that the lists are shared over.
struct Listing {
  static constexpr int kUnused = -1;

  bool is_given = false;
  bool skips_excess = false;
  int heads = 1;   // that have lists of their own
  int length = 0;  // of each list
  int keys = 0;    // on the token axis
  plan::Integers entries;
  int64_t batch_stride = 0;
  int64_t query_stride = 0;
  int64_t head_stride = 0;
  int64_t entry_stride = 0;

  SPANATTN_HD explicit operator bool() const { return is_given; }

  [[nodiscard]] SPANATTN_HD int64_t start_of(int batch, int query, int key_head) const {
    return batch * batch_stride + query * query_stride + key_head * head_stride;
  }
  [[nodiscard]] SPANATTN_HD int64_t entry(int64_t start, int n) const { return entries[start + n * entry_stride]; }

  // `seen` are the keys that the rest of the mask shows the query.
  [[nodiscard]] SPANATTN_HD int key_at(int64_t start, int n, plan::Interval seen) const {
    const int64_t key = entry(start, n);
    return seen.begin <= key && key < seen.end ? static_cast<int>(key) : kUnused;
  }

  [[nodiscard]] SPANATTN_HD Fault fault_at(int batch, int query, int head, int n) const {
    const int64_t key = entry(start_of(batch, query, head), n);
    return key < keys ? Fault{} : Fault{Fault::Rule::kNoKey, Fault::Name::kIndices, query, keys, key, batch};
  }
};

// A query's sequence, and the keys that the band shows it there. It needs no plan.
struct ListingQuery {
  SPANATTN_HD ListingQuery(const plan::Batch& batch, const plan::Band& band, int row, int query)
      : sequence(plan::clipped(batch.is_packed ? packed(batch, query) : plan::padded_sequence(batch, row), batch)),
        seen(band.within(sequence).touched_keys({query, query + 1})) {}

  plan::Sequence sequence;
  plan::Interval seen;

 private:
  SPANATTN_HD static plan::Sequence packed(const plan::Batch& batch, int query) {
    const int index = first_that(batch.packed_sequences,
                                 [&](int s) { return clamp_to(batch.q_bounds[s + 1], 0, batch.queries) > query; });
    if (index == batch.packed_sequences) return {};
    const auto range = [&](plan::Interval axis, const plan::Integers& offsets) {
      return plan::Interval{axis.at(offsets[index]), axis.at(offsets[index + 1])};
    };
    return {.index = index,
            .whole_queries = range(batch.whole_queries, batch.q_bounds),
            .whole_keys = range(batch.whole_keys, batch.k_bounds)};
  }
};

}  // namespace spanattn

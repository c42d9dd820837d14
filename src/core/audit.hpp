// Finds the bad values of an attention call, and the rows that they affect. Kernels clamp such values and go on; on a
// GPU an audit follows the pass and overwrites those rows with NaN. On the host it comes first, and refuses the call.
#pragma once

#include "core/fault.hpp"
#include "core/problem.hpp"

namespace spanattn {

// Batch rows, and their tokens on the whole problem's axes.
struct Damage {
  plan::Interval rows, queries, keys;
};

// The values that cut a batch into sequences, and those that place their keys in a cache.
struct SequenceAudit {
  Counts q, k;  // offsets if packed, otherwise lengths; their limits are the token axes
  int sequences = 0;
  bool is_packed = false;
  bool starts_at_zero = false;
  Pages pages;
  plan::Band band;  // of a paged call

  // Offsets, or batch rows.
  [[nodiscard]] SPANATTN_HD int entries() const { return sequences + (is_packed ? 1 : 0); }

  // Quick, for many threads: whether for_each_fault() would find one, if asked for each entry and each of its lanes.
  [[nodiscard]] SPANATTN_HD bool is_suspect(int n, int lane, int lanes) const {
    if (!is_packed) return q.fault_at(n) || k.fault_at(n) || is_cache_suspect(n, padded(n), lane, lanes);
    if (offset_fault(n, q.before(n), k.before(n))) return true;
    if (n == 0 || !pages) return false;
    const auto stretch = [&](const Counts& offsets) {
      return plan::Interval{clamp_to(offsets.before(n), 0, offsets.limit), clamped(offsets, n)};
    };
    return is_cache_suspect(n - 1, {{0, 1}, stretch(q), stretch(k)}, lane, lanes);
  }

  // Calls `visit(fault, damage)` for each faulty sequence, in order.
  template <class Visit>
  SPANATTN_HD void for_each_fault(const Visit& visit) const {
    if (is_packed) return for_each_packed_fault(visit);
    for (int n = 0; n < sequences; ++n) {
      if (const Fault fault = q.fault_at(n) | k.fault_at(n) | cache_fault(n, padded(n)))
        visit(fault, Damage{{n, n + 1}, {0, q.limit}, {0, k.limit}});
    }
  }

 private:
  // The planner raises an offset to the highest before it. A stretch is sound if that changes neither of its ends.
  template <class Visit>
  SPANATTN_HD void for_each_packed_fault(const Visit& visit) const {
    Damage stretch{.rows = {0, 1}};
    Fault at_begin;
    for (int n = 0; n <= sequences; ++n) {
      const Fault at_end = offset_fault(n, stretch.queries.end, stretch.keys.end);
      stretch.queries = {stretch.queries.end, greater(stretch.queries.end, clamped(q, n))};
      stretch.keys = {stretch.keys.end, greater(stretch.keys.end, clamped(k, n))};
      if (const Fault fault = at_begin | at_end | (n > 0 ? cache_fault(n - 1, stretch) : Fault{}))
        visit(fault, stretch);
      at_begin = at_end;
    }
    if (at_begin) visit(at_begin, Damage{{0, 1}, {stretch.queries.end, q.limit}, {stretch.keys.end, k.limit}});
  }

  [[nodiscard]] SPANATTN_HD Fault offset_fault(int n, int64_t q_floor, int64_t k_floor) const {
    const auto of = [&](const Counts& offsets, int64_t floor) -> Fault {
      if (n > 0 || !starts_at_zero || !offsets.values || offsets.values[0] == 0) return offsets.offset_fault(n, floor);
      return {Fault::Rule::kNotFromZero, offsets.name, 0, offsets.limit, offsets.values[0]};
    };
    return of(q, q_floor) | of(k, k_floor);
  }

  [[nodiscard]] SPANATTN_HD static int clamped(const Counts& counts, int n) {
    return counts.values ? clamp_to(counts.values[n], 0, counts.limit) : counts.limit;
  }
  [[nodiscard]] SPANATTN_HD Damage padded(int row) const {
    return {{row, row + 1}, {0, clamped(q, row)}, {0, clamped(k, row)}};
  }

  [[nodiscard]] SPANATTN_HD Fault slots_fault(int sequence, const Damage& tokens) const {
    return first_slot_fault(pages, sequence) | room_fault(Fault::Name::kK, pages, sequence, tokens.keys.size());
  }

  // No back end reads the keys before the first that the band shows, so their pages may be freed.
  [[nodiscard]] SPANATTN_HD plan::Interval columns_in_use(int sequence, const Damage& tokens) const {
    const plan::Interval queries{0, tokens.queries.size()};
    const plan::Interval keys{0, tokens.keys.size()};
    const plan::Interval seen = band.within({0, queries, keys, sequence, queries, keys}).touched_keys(queries);
    return seen.empty() ? plan::Interval{} : columns_of(pages, sequence, {seen.begin, keys.end});
  }

  [[nodiscard]] SPANATTN_HD Fault cache_fault(int sequence, const Damage& tokens) const {
    if (!pages) return {};
    if (const Fault fault = slots_fault(sequence, tokens)) return fault;
    const plan::Interval columns = columns_in_use(sequence, tokens);
    for (int column = columns.begin; column < columns.end; ++column) {
      if (const Fault fault = page_fault(Fault::Name::kK, pages, sequence, column)) return fault;
    }
    return {};
  }

  [[nodiscard]] SPANATTN_HD bool is_cache_suspect(int sequence, const Damage& tokens, int lane, int lanes) const {
    if (!pages) return false;
    if (slots_fault(sequence, tokens)) return true;
    const plan::Interval columns = columns_in_use(sequence, tokens);
    bool is_suspect = false;  // with no early exit, the loads overlap
    for (int64_t column = int64_t{columns.begin} + lane; column < columns.end; column += lanes)
      is_suspect |= static_cast<bool>(page_fault(Fault::Name::kK, pages, sequence, static_cast<int>(column)));
    return is_suspect;
  }
};

struct AuditedRanges {
  Fault::Name name = Fault::Name::kK;
  int limit = 0;
  plan::Integers begins, ends;

  [[nodiscard]] SPANATTN_HD Fault fault_at(int n) const {
    if (!begins || (begins[n] >= 0 && begins[n] <= ends[n] && ends[n] <= limit)) return {};
    return {Fault::Rule::kBadRange, name, n, limit, begins[n], ends[n]};
  }

  // Those between its ends. A bad range that has none could have meant any.
  [[nodiscard]] SPANATTN_HD plan::Interval tokens_at(int n) const {
    if (!begins) return {};
    const plan::Interval tokens{clamp_to(lesser(begins[n], ends[n]), 0, limit),
                                clamp_to(greater(begins[n], ends[n]), 0, limit)};
    return tokens.empty() && fault_at(n) ? plan::Interval{0, limit} : tokens;
  }
};

// One list of spans.
struct SpanAudit {
  int count = 0;
  AuditedRanges q, k;
  Counts kinds;

  [[nodiscard]] SPANATTN_HD Fault fault_at(int n) const { return q.fault_at(n) | k.fault_at(n) | kinds.fault_at(n); }
};

// What a pass wrote: out and lse, or dq, dk and dv.
struct AuditedResults {
  TokenTensor of_queries[2];
  TokenTensor of_keys[2];
  int first_query = 0;  // of a part, on the whole problem's axes
  int first_key = 0;

  // Each of `threads` writes its share.
  SPANATTN_HD void spoil(const Damage& damage, int thread, int threads) const {
    const auto own = [](plan::Interval tokens, int first, const TokenTensor& tensor) {
      return plan::Interval{tokens.begin - first, tokens.end - first}.clipped(tensor.tokens);
    };
    SPANATTN_NO_UNROLL
    for (int n = 0; n < 4; ++n) {
      const TokenTensor& tensor = n < 2 ? of_queries[n] : of_keys[n - 2];
      const plan::Interval tokens =
          n < 2 ? own(damage.queries, first_query, tensor) : own(damage.keys, first_key, tensor);
      for (int row = damage.rows.begin; row < damage.rows.end && tensor.data != nullptr; ++row)
        fill_with_nan(tensor, row, tokens, thread, threads);
    }
  }

 private:
  SPANATTN_HD static void fill_with_nan(const TokenTensor& tensor, int row, plan::Interval tokens, int thread,
                                        int threads) {
    const int lanes = lesser(threads, 32);
    for (int64_t vector = thread / lanes; vector < int64_t{tokens.size()} * tensor.heads; vector += threads / lanes) {
      const int64_t offset = tensor.offset(row, tokens.begin + static_cast<int>(vector / tensor.heads),
                                           static_cast<int>(vector % tensor.heads));
      for (int column = thread % lanes; column < tensor.size; column += lanes) {
        const int64_t index = offset + column * tensor.element_stride;
        if (tensor.dtype == SPANATTN_FLOAT32) {
          static_cast<float*>(tensor.data)[index] = NAN;
        } else {
          static_cast<uint16_t*>(tensor.data)[index] = 0x7FFF;  // in both 16-bit dtypes
        }
      }
    }
  }
};

// A call's values, as many as fit in a kernel's parameters. A mask with more lists of spans takes further audits.
struct Audit {
  static constexpr int kMostSpanLists = 4;

  SequenceAudit sequences;
  SpanAudit span_lists[kMostSpanLists];
  int span_list_count = 0;
  int rows = 0;  // of the batch

  // The most values that is_suspect() reads, roughly.
  [[nodiscard]] int64_t size() const {
    int64_t size = int64_t{sequences.entries()} * columns();
    for (int n = 0; n < span_list_count; ++n) size += span_lists[n].count;
    return size;
  }

  // True for one of the threads at least, if there is a fault.
  [[nodiscard]] SPANATTN_HD bool is_suspect(int thread, int threads) const {
    bool is_suspect = false;
    const int lanes = clamp_to(threads / greater(sequences.entries(), 1), 1, columns());
    for (int n = thread / lanes; n < sequences.entries(); n += threads / lanes)
      is_suspect |= sequences.is_suspect(n, thread % lanes, lanes);
    for (int list = 0; list < span_list_count; ++list) {
      for (int64_t n = thread; n < span_lists[list].count; n += threads)
        is_suspect |= static_cast<bool>(span_lists[list].fault_at(static_cast<int>(n)));
    }
    return is_suspect;
  }

  // Slow, and the same in every thread. A list's bad spans count as one, or each could cost a pass over the results.
  template <class Visit>
  SPANATTN_HD void for_each_fault(const Visit& visit) const {
    sequences.for_each_fault(visit);
    for (int list = 0; list < span_list_count; ++list) {
      const SpanAudit& spans = span_lists[list];
      Fault first;
      Damage damage{.rows = {0, rows}};
      for (int n = 0; n < spans.count; ++n) {
        const Fault fault = spans.fault_at(n);
        if (!fault) continue;
        first = first | fault;
        damage.queries = damage.queries | spans.q.tokens_at(n);
        damage.keys = damage.keys | spans.k.tokens_at(n);
      }
      if (first) visit(first, damage);
    }
  }

  // By all of a team's threads, once one has found the call suspect. Other teams may do the same at the same time.
  SPANATTN_HD void report(FaultRecord& record, const AuditedResults& results, int thread, int threads) const {
    bool records = thread == 0;
    for_each_fault([&](const Fault& fault, const Damage& damage) {
      if (records) record.keep_first(fault);
      records = false;
      results.spoil(damage, thread, threads);
    });
  }

 private:
  [[nodiscard]] SPANATTN_HD int columns() const {
    return sequences.pages.table ? sequences.pages.size.divide(sequences.pages.capacity) : 1;
  }
};

}  // namespace spanattn

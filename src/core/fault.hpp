// A bad value in one of the caller's integer tensors, and the rules that find one. The host and a GPU's threads apply
// the same rules.
#pragma once

#include "core/pages.hpp"

namespace spanattn {

struct Fault {
  // Beside each, what the numbers below mean for it.
  enum class Rule : uint8_t {
    kNone,
    kOutside,      // value is not from 0 to limit
    kDecreases,    // value follows other
    kNotFromZero,  // value is the first offset
    kBadRange,     // [value, other) is not inside [0, limit)
    kNoRoom,       // sequence index needs value slots from slot other, and has limit
    kNoPage,       // value is in row index and column other, and the cache has limit pages
    kNoPosition,   // other tokens turn from position value, and the tables have limit
    kNoKey,        // query index of batch row other lists value, and there are limit keys
  };
  enum class Name : uint8_t {
    kCuSeqlensQ,
    kCuSeqlensK,
    kQLens,
    kKLens,
    kQRanges,
    kKRanges,
    kKinds,
    kFirstSlots,
    kLengths,
    kCuSeqlens,
    kPositions,
    kK,
    kKCache,
    kIndices,
  };

  Rule rule = Rule::kNone;
  Name name = Name::kK;  // the argument; for kNoRoom and kNoPage, the cache
  int index = 0;
  int limit = 0;
  int64_t value = 0;
  int64_t other = 0;

  SPANATTN_HD explicit operator bool() const { return rule != Rule::kNone; }
  // The first of the two that is a fault.
  SPANATTN_HD Fault operator|(const Fault& next) const { return *this ? *this : next; }
};

// A device's first fault since the host last took one. It lies in pinned memory, so the host reads it without waiting.
struct FaultRecord {
  enum State : uint8_t { kEmpty, kClaimed, kWritten };

  unsigned state = kEmpty;
  Fault fault;

  SPANATTN_HD void keep_first(const Fault& found) {
    volatile unsigned& shared = state;
    if (shared != kEmpty) return;
#ifdef __CUDA_ARCH__
    // Atomic among the device's threads alone, which is enough: the host writes only after kWritten.
    if (atomicCAS(&state, kEmpty, kClaimed) != kEmpty) return;
#endif
    fault = found;
#ifdef __CUDA_ARCH__
    __threadfence_system();
#endif
    shared = kWritten;
  }
};

// Lengths, offsets, slots or kinds. Null values, as of an absent tensor, break no rule.
struct Counts {
  Fault::Name name = Fault::Name::kK;
  int limit = 0;
  plan::Integers values;

  [[nodiscard]] SPANATTN_HD Fault fault_at(int n) const {
    if (!values) return {};
    const int64_t value = values[n];
    if (value >= 0 && value <= limit) return {};
    return {Fault::Rule::kOutside, name, n, limit, value};
  }

  // An offset must also reach `floor`, which is an earlier one.
  [[nodiscard]] SPANATTN_HD Fault offset_fault(int n, int64_t floor) const {
    if (const Fault fault = fault_at(n); fault || !values || values[n] >= floor) return fault;
    return {Fault::Rule::kDecreases, name, n, limit, values[n], floor};
  }
  [[nodiscard]] SPANATTN_HD int64_t before(int n) const { return values && n > 0 ? values[n - 1] : 0; }
};

SPANATTN_HD Fault first_slot_fault(const Pages& pages, int sequence) {
  return Counts{Fault::Name::kFirstSlots, pages.capacity, pages.first_slots}.fault_at(sequence);
}

SPANATTN_HD Fault room_fault(Fault::Name cache, const Pages& pages, int sequence, int64_t keys) {
  const int first = pages.first_slot(sequence);
  if (keys <= pages.capacity - first) return {};
  return {Fault::Rule::kNoRoom, cache, sequence, pages.capacity, keys, first};
}

SPANATTN_HD Fault page_fault(Fault::Name cache, const Pages& pages, int sequence, int column) {
  const int64_t page = pages.entry(sequence, column);
  if (page >= 0 && page < pages.count) return {};
  return {Fault::Rule::kNoPage, cache, sequence, pages.count, page, column};
}

// The columns of the table that hold these keys, which have passed room_fault().
SPANATTN_HD plan::Interval columns_of(const Pages& pages, int sequence, plan::Interval keys) {
  if (keys.empty() || !pages.table) return {};
  const int first = pages.first_slot(sequence);
  return {pages.size.divide(first + keys.begin), pages.size.divide(first + keys.end - 1) + 1};
}

}  // namespace spanattn

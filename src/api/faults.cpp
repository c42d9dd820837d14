#include "api/faults.hpp"

#include "api/mask.hpp"
#include "api/views.hpp"
#include "cuda/host/fault_records.hpp"

namespace spanattn::api {
namespace {

struct Words {
  const char* argument;
  const char* limit = "";
};

Words words_for(Fault::Name name) {
  using enum Fault::Name;
  switch (name) {
    case kCuSeqlensQ: return {"cu_seqlens_q", "the number of queries, "};
    case kCuSeqlensK: return {"cu_seqlens_k", "the number of keys, "};
    case kQLens: return {"q_lens", "the number of queries, "};
    case kKLens: return {"k_lens", "the number of keys, "};
    case kQRanges: return {"q_ranges"};
    case kKRanges: return {"k_ranges"};
    case kKinds: return {"kinds"};
    case kFirstSlots: return {"first_slots", "a sequence's capacity, "};
    case kLengths: return {"lengths", "a sequence's capacity, "};
    case kCuSeqlens: return {"cu_seqlens", "the number of new tokens, "};
    case kPositions: return {"positions"};
    case kKCache: return {"k_cache"};
    default: return {"k"};
  }
}

std::string message_of(const Fault& fault) {
  using enum Fault::Rule;
  const auto [argument, limit] = words_for(fault.name);
  const std::string entry = join(argument, "[", fault.index, "] is ");
  switch (fault.rule) {
    case kDecreases: return join(entry, fault.value, " after ", fault.other, "; cumulative lengths must not decrease");
    case kNotFromZero:
      return join(entry, fault.value,
                  "; offsets must start at 0: prepend the 0, or slice the tensors to leave out their first tokens");
    case kBadRange:
      return join(entry, "[", fault.value, ", ", fault.other, "); it needs 0 <= begin <= end <= ", fault.limit);
    case kNoRoom:
      return join("sequence ", fault.index, " needs ", fault.value, " slots",
                  fault.other > 0 ? join(" from first_slots[] = ", fault.other) : "", ", but its capacity in ",
                  argument, " is ", fault.limit);
    case kNoPage:
      return join("page_table[", fault.index, ", ", fault.other, "] is ", fault.value, " and is in use; ", argument,
                  " has pages 0 to ", fault.limit - 1);
    case kNoPosition:
      return join(entry, fault.value, " and ", fault.other, " tokens turn from there, but rotary_cos has ", fault.limit,
                  " positions");
    case kNoKey:
      return join("indices lists ", fault.value, " for query ", fault.index, " of batch row ", fault.other,
                  ", but there are ", fault.limit, " keys; an unused entry is negative");
    default: return join(entry, fault.value, "; it must lie between 0 and ", limit, fault.limit);
  }
}

}  // namespace

void refuse(const Fault& fault) {
  if (fault) bad_value(message_of(fault));
}

void refuse_faults(std::span<const Audit> audits) {
  for (const Audit& audit : audits) audit.for_each_fault([](const Fault& fault, const Damage&) { refuse(fault); });
}

void refuse_faults(const Listing& listing, int rows, int queries) {
  if (listing.skips_excess) return;
  for (int list = 0; list < rows * queries; ++list) {
    for (int head = 0; head < listing.heads; ++head) {
      for (int n = 0; n < listing.length; ++n) refuse(listing.fault_at(list / queries, list % queries, head, n));
    }
  }
}

void report_earlier_fault([[maybe_unused]] spanattn_device device) {
#ifdef SPANATTN_WITH_CUDA
  if (device.type != SPANATTN_CUDA) return;
  if (const Fault fault = cuda::take_fault(device.index)) {
    throw Failure(SPANATTN_EARLIER_FAULT, join("an earlier call on ", device_name(device),
                                               " was at fault, and what that affects is NaN: ", message_of(fault)));
  }
#endif
}

CallAudits audits_of(const Problem& problem) {
  const spanattn_call& call = problem.call;
  // Paged calls have no backward pass, so their geometry is never transposed.
  const bool has_cache = is_given(call.page_table) || is_given(call.first_slots);
  if (problem.is_mask_validated && !has_cache) return {};
  const int keys = has_cache ? problem.geometry.batch.keys : problem.k.tokens;
  const CheckedMask mask(call.mask, {problem.q.batch, problem.q.tokens, keys, problem.q.heads}, call.part);
  return {mask.audits(problem.device, problem.pages, problem.geometry.band),
          problem.listing && !problem.listing.skips_excess && !problem.is_mask_validated};
}

AuditedResults results_of(const Problem& problem) {
  const plan::Batch& batch = problem.geometry.batch;
  const int first_owned = -batch.whole_queries.begin;
  const int first_visited = -batch.whole_keys.begin;
  if (problem.is_backward) return {{problem.dq}, {problem.dk, problem.dv}, first_visited, first_owned};
  return {{problem.out, problem.lse}, {}, first_owned, first_visited};
}

}  // namespace spanattn::api

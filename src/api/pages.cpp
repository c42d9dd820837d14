#include "api/pages.hpp"

#include "api/faults.hpp"
#include "api/mask.hpp"

namespace spanattn::api {
namespace {

spanattn_mask mask_of(const spanattn_call& call) {
  return call.mask == nullptr ? spanattn_mask{} : read_struct("mask", call.mask);
}

int64_t batch_of(const spanattn_call& call) { return call.q.rank == 4 ? call.q.shape[0] : 1; }

int64_t count_sequences(const spanattn_call& call) {
  const spanattn_mask mask = mask_of(call);
  return is_given(mask.cu_seqlens_q) ? count_packed({"cu_seqlens_q", mask.cu_seqlens_q}) : batch_of(call);
}

}  // namespace

void need_pages(Argument cache) {
  cache.need_axes(4, 4, "[pages, page size, heads, head size]");
  cache.need_tokens(/*may_be_e4m3=*/true);
}

CheckedPages::CheckedPages(Argument cache, const spanattn_tensor& table, const spanattn_tensor& first_slots,
                           int64_t sequences)
    : table_(table), first_slots_(first_slots) {
  const int64_t count = cache.tensor.shape[0];
  const int64_t size = cache.tensor.shape[1];
  int64_t columns = 1;
  if (is_given(table)) {
    const Argument argument{"page_table", table};
    argument.need_axes(2, 2, "[sequences, columns]");
    columns = table.shape[1];
    argument.need_integers({sequences, columns}, "[sequences, columns]");
    argument.need_data();
    if (columns > plan::kMaxTokens / std::max<int64_t>(size, 1)) {
      bad_value("page_table has ", columns, " columns, of ", size, " slots each; a sequence must have under 2^31");
    }
  } else if (count < sequences) {
    bad_value(cache.name, " has shape ", cache.shape(), "; without a page_table it needs a page for each of the ",
              sequences, " sequences");
  }
  if (is_given(first_slots)) {
    const Argument argument{"first_slots", first_slots};
    argument.need_integers({sequences}, "[sequences]");
    argument.need_data();
  }
  if (count == 0 || columns * size == 0) return;
  pages_ = {.count = static_cast<int>(count),
            .capacity = static_cast<int>(columns * size),
            .size = Divisor(static_cast<int>(size)),
            .table = integers_of(table),
            .row_stride = table.strides[0],
            .first_slots = integers_of(first_slots)};
  pages_.table.stride = table.strides[1];
}

void CheckedPages::need_device(spanattn_device device) const {
  if (is_given(table_)) Argument{"page_table", table_}.need_device(device);
  if (is_given(first_slots_)) Argument{"first_slots", first_slots_}.need_device(device);
}

Pages CheckedPages::known_on_host() const {
  Pages known = pages_;
  if (is_unreadable(first_slots_)) known.first_slots = {};
  if (is_unreadable(first_slots_) || is_unreadable(table_)) known.table = {};
  return known;
}

CheckedPages pages_of(const spanattn_call& call) {
  if (call.gradients != nullptr) bad_value("page_table or first_slots is given, but paged calls have no backward pass");
  if (call.part != nullptr) bad_value("page_table or first_slots is given, but a paged call cannot be a part");
  const spanattn_mask mask = mask_of(call);
  if (is_given(call.first_slots) && !is_given(mask.k_lens) && !is_given(mask.cu_seqlens_k)) {
    bad_value("first_slots is given, but the mask does not say how many keys follow; give it k_lens or cu_seqlens_k");
  }
  return {{"k", call.k}, call.page_table, call.first_slots, count_sequences(call)};
}

spanattn_extent extent_of(const spanattn_call& call, const Pages& pages) {
  const Argument q{"q", call.q};
  const int64_t sequences = count_sequences(call);
  if (sequences * pages.capacity > plan::kMaxTokens) {
    bad_value("there are ", sequences, " sequences of ", pages.capacity, " slots; they must have under 2^31 in all");
  }
  const bool is_packed = is_given(mask_of(call).cu_seqlens_q);
  return {batch_of(call), q.from_end(3), (is_packed ? sequences : 1) * pages.capacity, q.from_end(2)};
}

void check_page_values(const spanattn_call* call) {
  const spanattn_call given = read_struct("call", call);
  if (!is_paged(given)) return;
  Argument{"q", given.q}.need_tokens();
  need_pages({"k", given.k});
  const CheckedPages pages = pages_of(given);
  const CheckedMask checked(given.mask, extent_of(given, pages.pages()));
  checked.check_values();
  Pages known = pages.known_on_host();
  for (int s = 0; s < checked.sequences(); ++s) refuse(first_slot_fault(known, s));

  // The lengths say which slots and pages are in use.
  const spanattn_mask mask = mask_of(given);
  if (is_unreadable(mask.cu_seqlens_k) || is_unreadable(mask.k_lens)) return;
  if (is_unreadable(mask.cu_seqlens_q) || is_unreadable(mask.q_lens)) known.table = {};
  refuse_faults(checked.audits(kHostDevice, known, checked.geometry().band));
}

}  // namespace spanattn::api

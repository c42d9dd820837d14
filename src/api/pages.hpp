// Validating a paged cache: its table and its first slots.
#pragma once

#include <spanattn/spanattn.h>

#include "api/views.hpp"

namespace spanattn::api {

class CheckedPages {
 public:
  // `cache` has passed need_pages(). Either of the others may be absent.
  CheckedPages(Argument cache, const spanattn_tensor& table, const spanattn_tensor& first_slots, int64_t sequences);

  void need_device(spanattn_device device) const;

  // Without what the host cannot read. The table goes with the first slots, which say what part of it is in use.
  [[nodiscard]] Pages known_on_host() const;
  [[nodiscard]] const Pages& pages() const { return pages_; }

 private:
  spanattn_tensor table_;
  spanattn_tensor first_slots_;
  Pages pages_;
};

// Floating, [pages, page size, heads, size], and within the limits.
void need_pages(Argument cache);

inline bool is_paged(const spanattn_call& call) { return is_given(call.page_table) || is_given(call.first_slots); }

// Of a paged call.
CheckedPages pages_of(const spanattn_call& call);
spanattn_extent extent_of(const spanattn_call& call, const Pages& pages);

// As spanattn_check_pages says.
void check_page_values(const spanattn_call* call);

}  // namespace spanattn::api

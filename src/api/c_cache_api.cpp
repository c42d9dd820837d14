// The C ABI, with its entry points for caches.
#include "api/c_api.cpp"  // NOLINT(bugprone-suspicious-include): they share its last error
#include "api/pages.hpp"

spanattn_status spanattn_check_pages(const spanattn_call* call) {
  return api::guarded([&] { api::check_page_values(call); });
}

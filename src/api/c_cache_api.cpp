// The C ABI, with its entry points for caches.
#include "api/append.hpp"
#include "api/c_api.cpp"  // NOLINT(bugprone-suspicious-include): they share its last error
#include "api/pages.hpp"

spanattn_status spanattn_append(const spanattn_appending* appending) {
  return api::guarded([&] { api::append(appending); });
}

spanattn_status spanattn_check_append(const spanattn_appending* appending) {
  return api::guarded([&] { api::check_appended_values(appending); });
}

spanattn_status spanattn_check_pages(const spanattn_call* call) {
  return api::guarded([&] { api::check_page_values(call); });
}

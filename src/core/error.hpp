#pragma once

#include <spanattn/spanattn.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace spanattn {

// Thrown anywhere inside the library; the C ABI turns it into a status and a message.
class Failure : public std::runtime_error {
 public:
  Failure(spanattn_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] spanattn_status status() const { return status_; }

 private:
  spanattn_status status_;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void bad_value(const Parts&... parts) {
  throw Failure(SPANATTN_BAD_VALUE, join(parts...));
}

template <class... Parts>
[[noreturn]] void bad_type(const Parts&... parts) {
  throw Failure(SPANATTN_BAD_TYPE, join(parts...));
}

}  // namespace spanattn

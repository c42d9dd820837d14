// The back ends, and the choice among them.
#pragma once

#include <string>

#include "api/call.hpp"

namespace spanattn::api {

struct Choice {
  const Backend* backend = nullptr;
  std::string reason;
  bool is_fallback = false;
};

const Backend& backend_by_id(int id);

// Throws if the call forces a back end that cannot serve it.
Choice choose_backend(const CheckedCall& call);

}  // namespace spanattn::api

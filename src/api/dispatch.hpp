// The back ends, what each can do, and the choice among them.
#pragma once

#include <string>

#include "api/call.hpp"
#include "plan/plan.hpp"

namespace spanattn::api {

// What a back end can do in one pass.
struct Pass {
  int min_head_size;
  int max_head_size;
  unsigned features;
  // Null for a back end that runs outside the library.
  Requirements (*requirements)(const Problem& problem) = nullptr;
  void (*run)(const Problem& problem, const plan::Plan& plan, void* workspace) = nullptr;
};

struct Backend {
  spanattn_backend id;
  const char* name;
  unsigned dtypes;  // bit n is spanattn_dtype n
  // Empty if it can run on the device.
  std::string (*why_unusable)(spanattn_device device);
  void (*plan)(const Problem& problem, const plan::Plan& plan) = nullptr;
  Pass forward;
  Pass backward;

  [[nodiscard]] const Pass& pass_for(const Problem& problem) const { return problem.is_backward ? backward : forward; }
};

struct Choice {
  const Backend* backend = nullptr;
  std::string reason;
  bool is_fallback = false;
};

const Backend& backend_by_id(int id);

// Throws if the call forces a back end that cannot serve it.
Choice choose_backend(const CheckedCall& call);

}  // namespace spanattn::api

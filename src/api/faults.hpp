// Reporting bad values: at once where the host can read them, and otherwise at a later call.
#pragma once

#include <span>
#include <vector>

#include "core/audit.hpp"

namespace spanattn::api {

// Throws if it is a fault.
void refuse(const Fault& fault);
// Their values must lie on the host.
void refuse_faults(std::span<const Audit> audits);
void refuse_faults(const Listing& listing, int rows, int queries);

// Throws what a kernel of an earlier call has recorded by now, once.
void report_earlier_fault(spanattn_device device);

struct CallAudits {
  std::vector<Audit> of_mask;  // empty if none of its values can be bad
  bool has_lists = false;      // that can
};

CallAudits audits_of(const Problem& problem);
AuditedResults results_of(const Problem& problem);

}  // namespace spanattn::api

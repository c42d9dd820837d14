// Reporting bad values: at once where the host can read them, and otherwise at a later call.
#pragma once

#include <span>
#include <vector>

#include "api/call.hpp"
#include "core/audit.hpp"

namespace spanattn::api {

// Throws if it is a fault.
void refuse(const Fault& fault);
// Their values must lie on the host.
void refuse_faults(std::span<const Audit> audits);

// Throws what a kernel of an earlier call has recorded by now, once.
void report_earlier_fault(spanattn_device device);

// Empty if none of the call's values can be bad.
std::vector<Audit> audits_of(const CheckedCall& call);
AuditedResults results_of(const Problem& problem);

}  // namespace spanattn::api

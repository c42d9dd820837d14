#pragma once

#include "core/audit.hpp"

namespace spanattn::cuda {

// One launch, which must follow the problem's pass on its stream.
void audit_on_device(const Audit& audit, const AuditedResults& results, const Problem& problem);

// The same for the problem's lists. A query that lists a key past the last is spoiled.
void audit_lists(const AuditedResults& results, const Problem& problem);

}  // namespace spanattn::cuda

// The plainest geometry that holds a BITS term's cells.
#pragma once

#include <spanattn/spanattn.h>

#include "plan/geometry.hpp"

namespace spanattn::plan {

// `extent` has as many batch rows and heads as the leaf's map. Cells past its tokens must be hidden in every record.
void fit_bits(const Leaf& leaf, spanattn_extent extent, spanattn_fit& fit);

}  // namespace spanattn::plan

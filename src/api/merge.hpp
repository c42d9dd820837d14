#pragma once

#include <spanattn/spanattn.h>

namespace spanattn::api {

// Validates all of the call before it says that the library cannot serve it.
void merge(const spanattn_merging* call);

}  // namespace spanattn::api

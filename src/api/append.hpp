#pragma once

#include <spanattn/spanattn.h>

#include "core/append.hpp"

namespace spanattn::api {

// Validates all of the call before it says that the library cannot serve it.
void append(const spanattn_appending* call);

// Validates all but its values.
Appending appending_of(const spanattn_appending* call);

// As spanattn_check_append says.
void check_appended_values(const spanattn_appending* call);

}  // namespace spanattn::api

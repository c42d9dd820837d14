#pragma once

#include <spanattn/spanattn.h>

#include <span>

#include "plan/geometry.hpp"

namespace spanattn::api {

// Sets the geometry's band, pattern and span sources from valid terms. Bands that apply to the whole mask go into its
// band, which needs no planning; bands under one & become one leaf, and so do spans under one |.
void compile_expression(std::span<const spanattn_term> terms, plan::Geometry& geometry);

}  // namespace spanattn::api

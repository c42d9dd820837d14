// Copies between the caller's tensors and their stand-ins; see route/workspace.hpp.
#pragma once

#include "core/problem.hpp"

namespace spanattn::cuda {

// Copies as many elements of each vector as both have, times `sign`, which is 1, 0 or -1. Only float32 may change its
// dtype.
void copy_unless_same(const TokenTensor& from, const TokenTensor& to, void* stream, float sign = 1);

// From float32 to any floating dtype.
void write_sums(const TokenTensor& sums, const TokenTensor& to, float factor, bool adds, void* stream);

}  // namespace spanattn::cuda

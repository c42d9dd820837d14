// Stand-ins for tensors that the kernels' 16-byte accesses cannot address.
#pragma once

#include "core/problem.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// The tensor itself if its vectors are contiguous and start on multiples of 16 bytes; otherwise room for a copy.
// One that the call lacks stays so.
TokenTensor readable(const TokenTensor& tensor, Arena& workspace);
TokenTensor readable_copy(const TokenTensor& tensor, Arena& workspace);

// The same, but the vectors also end on such multiples: a stand-in's may be longer.
TokenTensor writable(const TokenTensor& tensor, Arena& workspace);

// Copies as many elements of each vector as both have, times `sign`, which is 1, 0 or -1.
void copy_unless_same(const TokenTensor& from, const TokenTensor& to, void* stream, float sign = 1);

}  // namespace spanattn::cuda

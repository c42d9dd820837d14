// Stand-ins for tensors that the kernels' 16-byte accesses cannot address.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problem.hpp"
#include "plan/arena.hpp"

namespace spanattn::cuda {

// Its last axis is contiguous, and each of its vectors starts on a multiple of 16 bytes.
bool is_aligned(const TokenTensor& tensor);

// Also ends each vector there.
bool is_aligned_and_whole(const TokenTensor& tensor);

// A contiguous tensor of the same shape, but with its vectors padded to multiples of 16 bytes.
TokenTensor take_padded_like(const TokenTensor& tensor, Arena& arena);

// Copies as many elements of each vector as both have, times `sign`: 1, or for 16-bit tensors 0 or -1.
void copy_tensor(const TokenTensor& from, const TokenTensor& to, int sign, cudaStream_t stream);

}  // namespace spanattn::cuda

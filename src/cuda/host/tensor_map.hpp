// Tensor maps of 16-bit tensors from route/workspace.hpp, in boxes of `height` tokens by one panel.
//
// Their dimensions are, innermost first: column, row, origin, head, batch. A box's tokens are its origin plus its rows.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace spanattn::sm90 {

// The origin is always 0, so a box is clipped only where the tensor ends. It holds its heads one below the other.
CUtensorMap make_plain_map(const TokenTensor& tensor, int height, int heads = 1);

// For K and V, whose tiles must not hold a neighbouring sequence's rows: 0 x NaN would carry those into the result. The
// origin is a tile's first token and rows run from 0 to `height`, so a box that starts at row -n loads n rows of zeros
// and then the tokens. Putting the zeros last would need a base address before the tensor, on which loads can fault.
CUtensorMap make_clipping_map(const TokenTensor& tensor, int height);

}  // namespace spanattn::sm90

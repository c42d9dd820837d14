// Tensor maps that clip at the end of a sequence.
//
// TMA clips a box at the edge of the tensor, so a sequence's last tile would load its neighbour's rows, and 0 x NaN
// would carry them into the result. These maps address tokens twice, with the same stride: by a row that runs from 0 to
// the box's height, and by the token at which those rows end. Starting at row `height - n` leaves n rows in bounds; the
// rest load as zeros and are never stored. The base lies `height` rows before the tensor, but nothing there is touched.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace spanattn::sm90 {

// Of a 16-bit tensor that cuda::is_aligned(), in boxes of `height` tokens by one panel. The dimensions are, innermost
// first: column, row, end token, head, batch.
CUtensorMap make_tensor_map(const TokenTensor& tensor, int height);

}  // namespace spanattn::sm90

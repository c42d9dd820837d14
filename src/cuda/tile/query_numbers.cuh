#pragma once

#include "cuda/ptx/basic.cuh"
#include "cuda/support/backward_rows.hpp"

namespace spanattn::cuda {

// A thread's numbers for the columns of a fragment.
template <int kColumns>
struct ColumnNumbers {
  float4 steps[kColumns / 16];

  // That of an accumulator's value n.
  SPANATTN_DEVICE float operator[](int n) const {
    const float numbers[] = {steps[n / 8].x, steps[n / 8].y, steps[n / 8].z, steps[n / 8].w};
    return numbers[n / 4 % 2 * 2 + n % 2];
  }
};

// One number for each query of a tile in shared memory, laid out so that a thread reads four of its own at once.
template <int kQueries>
struct QueryNumbers {
  float4 quads[kQueries / 4];

  SPANATTN_DEVICE float& operator[](int query) {
    return reinterpret_cast<float*>(quads)[position_among_sixteen(query)];
  }

  template <int kColumns = kQueries>
  SPANATTN_DEVICE ColumnNumbers<kColumns> own(int lane, int first_query = 0) const {
    ColumnNumbers<kColumns> own;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step)
      own.steps[step] = quads[(first_query >> 2) + 4 * step + (lane & 3)];
    return own;
  }
};

}  // namespace spanattn::cuda

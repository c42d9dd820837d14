// Writing one warp's 16 rows of dK and dV. No barrier wider than the warp is needed.
#pragma once

#include "cuda/kernels/sm90_backward/shared.cuh"
#include "cuda/ptx/global.cuh"

namespace spanattn::sm90 {

// The warp's buffer must be free.
template <class T>
class KeyOutput {
 public:
  // `first_row` is the warp's among the item's keys; negative in the rows of zeros before them.
  SPANATTN_DEVICE KeyOutput(const BackwardParams& params, BackwardShared<T>& shared, const plan::WorkItem& item,
                            int first_row, int warp, bool accumulates)
      : panel_(shared.buffers[0][warp].panel),
        accumulates_(accumulates),
        batch_(item.sequence.batch),
        head_(params.schedule.key_head(item.head)),
        first_key_(item.region.queries.begin),
        first_row_(first_row) {}

  // From here on the tensors are the results of pieces.
  SPANATTN_DEVICE void aim_at(int result) {
    accumulates_ = false;
    batch_ = result;
    head_ = 0;
    first_key_ = 0;
  }

  template <class Columns>
  SPANATTN_DEVICE void store(const Accumulator<Columns::kCount>& sums, Columns columns,
                             const TokenTensor& tensor) const {
    if (tensor.dtype == SPANATTN_FLOAT32) return store_wide(sums, columns, tensor);
    // Through the buffer, so that each lane writes 16 bytes of a row.
#pragma unroll
    for (int first = 0; first < Columns::kCount; first += kPanelColumns) {
      const int width = lesser(Columns::kCount - first, kPanelColumns);
      __syncwarp();
#pragma unroll
      for (int step = 0; step < width / 16; ++step) {
        uint32_t matrix[4];
        sums.template round_step<T::kElement>(first / 16 + step, matrix);
        ptx::store_matrix(panel_.matrix_address(0, step), matrix);
      }
      __syncwarp();
      const int chunk = lane_ % 8;
      const int column = columns.column(first) + 8 * chunk;
#pragma unroll
      for (int n = 0; n < kWarpRows / 4; ++n) {
        const int row = lane_ / 8 + 4 * n;
        const uint4 values = panel_.chunk(row, chunk);
        if (first_row_ + row >= 0 && 8 * chunk < width && column < tensor.size)
          static_cast<uint4*>(tensor.data)[(offset_of(row, tensor) + column) >> 3] = values;
      }
    }
  }

 private:
  template <class Columns>
  SPANATTN_DEVICE void store_wide(const Accumulator<Columns::kCount>& sums, Columns columns,
                                  const TokenTensor& tensor) const {
#pragma unroll
    for (int own_row = 0; own_row < 2; ++own_row) {
      const int row = ptx::lane_afresh() / 4 + 8 * own_row;
      float* vector = static_cast<float*>(tensor.data) + offset_of(row, tensor);
#pragma unroll
      for (int n = 0; n < Columns::kCount / 8; ++n) {
        const int column = columns.column(8 * n) + 2 * (lane_ % 4);
        const float* own = sums.values + 4 * n + 2 * own_row;
        // An atomic addition only because it need not wait for a load: nothing else writes here meanwhile.
        if (first_row_ + row >= 0 && column < tensor.size)
          ptx::add_or_store(accumulates_, vector + column, own[0], own[1]);
      }
    }
  }

  SPANATTN_DEVICE int64_t offset_of(int row, const TokenTensor& tensor) const {
    return tensor.offset(batch_, first_key_ + first_row_ + row, head_);
  }

  SharedTile<kWarpRows, kPanelColumns>& panel_;
  bool accumulates_;
  int lane_ = ptx::lane_afresh();
  int batch_;
  int head_;
  int first_key_;
  int first_row_;
};

}  // namespace spanattn::sm90

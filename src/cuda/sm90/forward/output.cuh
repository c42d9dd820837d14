// Writing one warp's 16 rows of a job. No barrier wider than the warp is needed.
#pragma once

#include "cuda/common/merge_row.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/sm90/forward/shared.cuh"

namespace spanattn::sm90 {

template <class T>
class WarpOutput {
 public:
  using Rows = Accumulator<T::kValueSize>;
  using Buffer = typename ForwardShared<T>::OutTile;

  // `first_row` counts from the item's first query.
  SPANATTN_DEVICE WarpOutput(const ForwardParams& params, const plan::WorkItem& item, int first_row)
      : params_(params),
        batch_(item.sequence.batch),
        head_(item.head),
        rows_(item.region.queries.slice(first_row, kWarpRows)) {}

  // Of the rows that exist.
  SPANATTN_DEVICE bool is_finite(Rows& out) const {
    const cuda::RowValues zeros = out.zero_if_finite();
    const uint32_t faults = (zeros[0] != 0 ? 1 : 0) | (zeros[1] != 0 ? 2 : 0);
    return !WarpTeam::any((faults & ((has_row(0) ? 1 : 0) | (has_row(1) ? 2 : 0))) != 0);
  }

  // Fills the buffer from this panel on. Doing the first well before store() hides the wait in its fence.
  SPANATTN_DEVICE static void stage(const Rows& out, Buffer& buffer, int first_panel = 0) {
    if constexpr (T::kOutPanels > 0) {
      await_buffer();
#pragma unroll
      for (int step = 0; step < 4 * Buffer::kPanels; ++step) {
        uint32_t matrix[4];
        out.template round_step<T::kElement>(4 * first_panel + step, matrix);
        ptx::store_matrix(buffer.matrix_address(0, step), matrix);
      }
    }
  }

  // After stage().
  SPANATTN_DEVICE void store(const Rows& out, const cuda::RowTotals& totals, Buffer& buffer) const {
    if (params_.out.dtype == SPANATTN_FLOAT32) {
      if (params_.merges) return merge(out, totals);
      store_from_registers<float2>(out, [](float low, float high) { return float2{low, high}; });
    } else if constexpr (T::kOutPanels == 0) {
      store_from_registers<uint32_t>(out, [](float low, float high) { return ptx::pack<T::kElement>(low, high); });
    } else {
      store_through(buffer, out);
    }
    store_lse(totals);
  }

  SPANATTN_DEVICE void store_keyless() const {
    if (params_.merges) return;
    store_lse({.log_sum = {-INFINITY, -INFINITY}});
    const TokenTensor& out = params_.out;
    const int per_chunk = out.dtype == SPANATTN_FLOAT32 ? 4 : 8;  // of 16 bytes, which divide the size and the strides
    const int chunks = out.size / per_chunk;
    for (int n = WarpTeam::rank(); n < rows_.size() * chunks; n += cuda::kWarpSize) {
      const int64_t offset = out.offset(batch_, rows_.begin + n / chunks, head_);
      static_cast<uint4*>(out.data)[(per_chunk == 4 ? offset >> 2 : offset >> 3) + n % chunks] = {};
    }
  }

 private:
  SPANATTN_DEVICE static int index_of(int own_row) { return WarpTeam::rank() / 4 + 8 * own_row; }
  SPANATTN_DEVICE bool has_row(int own_row) const { return index_of(own_row) < rows_.size(); }

  // Calls `visit(row, its offset in tensor)` for those of the thread's two rows that exist.
  template <class Visit>
  SPANATTN_DEVICE void for_own_rows(const TokenTensor& tensor, const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (has_row(row)) visit(row, tensor.offset(batch_, rows_.begin + index_of(row), head_));
    }
  }

  SPANATTN_DEVICE void merge(const Rows& out, const cuda::RowTotals& totals) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool has_keys = has_row(row) && totals.log_sum[row] != -INFINITY;
      const int query = rows_.begin + index_of(row);
      cuda::merge_row(out, row, totals.lse(row, params_.scale), has_keys ? params_.out.size : 0,
                      static_cast<float*>(params_.out.data) + params_.out.offset(batch_, query, head_),
                      static_cast<float*>(params_.lse.data) + params_.lse.offset(batch_, query, head_));
    }
  }

  SPANATTN_DEVICE void store_lse(const cuda::RowTotals& totals) const {
    if (params_.lse.data == nullptr || WarpTeam::rank() % 4 != 0) return;
    for_own_rows(params_.lse, [&](int row, int64_t offset) {
      static_cast<float*>(params_.lse.data)[offset] = totals.lse(row, params_.scale);
    });
    if (params_.lse_parts.data == nullptr) return;
    for_own_rows(params_.lse_parts, [&](int row, int64_t offset) {
      float* parts = static_cast<float*>(params_.lse_parts.data) + offset;
      parts[0] = totals.peak[row];
      parts[params_.lse_parts.element_stride] = totals.log_sum[row];
    });
  }

  template <class Pair, class MakePair>
  SPANATTN_DEVICE void store_from_registers(const Rows& out, const MakePair& make_pair) const {
    for_own_rows(params_.out, [&](int row, int64_t offset) {
      out.store_row(row, static_cast<Pair*>(params_.out.data) + (offset >> 1), params_.out.size, make_pair);
    });
  }

  SPANATTN_DEVICE void store_through(Buffer& buffer, const Rows& out) const {
#pragma unroll
    for (int first = 0; first < T::kValueSize / kPanelColumns; first += Buffer::kPanels) {
      if (first > 0) stage(out, buffer, first);
      publish_staged();
      if (WarpTeam::any(rows_.size() < kWarpRows)) {
        copy_rows(buffer, first);
      } else if (WarpTeam::rank() == 0) {
#pragma unroll
        for (int panel = 0; panel < Buffer::kPanels; ++panel) {
          ptx::tma_store(params_.out_map, TilePosition{batch_, head_, rows_.begin}.box(first + panel),
                         buffer.address(panel));
        }
        ptx::commit_stores();
      }
    }
  }

  // Where the sequence ends inside the warp's rows, TMA would write on into the next.
  SPANATTN_DEVICE void copy_rows(const Buffer& buffer, int first_panel) const {
    constexpr int kChunks = 8 * Buffer::kPanels;  // of 16 bytes, in a row
    const int chunk = WarpTeam::rank() % kChunks;
    const int column = first_panel * kPanelColumns + 8 * chunk;
#pragma unroll 1
    for (int row = WarpTeam::rank() / kChunks; row < rows_.size() && column < params_.out.size;
         row += cuda::kWarpSize / kChunks) {
      const int64_t offset = params_.out.offset(batch_, rows_.begin + row, head_) + column;
      static_cast<uint4*>(params_.out.data)[offset >> 3] = buffer.chunk(row, chunk);
    }
  }

  const ForwardParams& params_;
  int batch_;
  int head_;
  Interval rows_;
};

}  // namespace spanattn::sm90

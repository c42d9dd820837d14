// Writing one warp's 16 rows of a job. No barrier wider than the warp is needed.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm90/forward/shared.cuh"

namespace spanattn::sm90 {

template <class T>
class WarpOutput {
 public:
  using Rows = Accumulator<T::kValueSize>;

  // `first_row` counts from the item's first query.
  SPANATTN_DEVICE WarpOutput(const ForwardParams& params, const plan::WorkItem& item, int first_row)
      : params_(params), tokens_{item.sequence.batch, item.head, item.region.queries.slice(first_row, kWarpRows)} {}

  SPANATTN_DEVICE void store(Rows& out, cuda::RowValues lse, typename ForwardShared<T>::OutTile& buffer) const {
    store_lse(lse);
    if (params_.out.dtype == SPANATTN_FLOAT32) {
      store_from_registers<float2>(out, [](float low, float high) { return float2{low, high}; });
    } else if constexpr (T::kOutPanels == 0) {
      store_from_registers<uint32_t>(out, [](float low, float high) { return ptx::pack<T::kElement>(low, high); });
    } else {
      store_through(buffer, out);
    }
  }

  SPANATTN_DEVICE void store_keyless() const {
    store_lse({-INFINITY, -INFINITY});
    const TokenTensor& out = params_.out;
    const int per_chunk = out.dtype == SPANATTN_FLOAT32 ? 4 : 8;  // of 16 bytes, which divide the size and the strides
    const int chunks = out.size / per_chunk;
    for (int n = WarpTeam::rank(); n < tokens_.range.size() * chunks; n += cuda::kWarpSize) {
      const int64_t offset = out.offset(tokens_.batch, tokens_.range.begin + n / chunks, tokens_.head);
      static_cast<uint4*>(out.data)[(per_chunk == 4 ? offset >> 2 : offset >> 3) + n % chunks] = {};
    }
  }

 private:
  // Calls `visit(row, its offset in tensor)` for those of the thread's two rows that exist.
  template <class Visit>
  SPANATTN_DEVICE void for_own_rows(const TokenTensor& tensor, const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = WarpTeam::rank() / 4 + 8 * row;
      if (index < tokens_.range.size()) visit(row, tensor.offset(tokens_.batch, tokens_.range.begin + index, tokens_.head));
    }
  }

  SPANATTN_DEVICE void store_lse(cuda::RowValues lse) const {
    if (params_.lse.data == nullptr || WarpTeam::rank() % 4 != 0) return;
    for_own_rows(params_.lse, [&](int row, int64_t offset) { static_cast<float*>(params_.lse.data)[offset] = lse[row]; });
  }

  template <class Pair, class MakePair>
  SPANATTN_DEVICE void store_from_registers(const Rows& out, const MakePair& make_pair) const {
    const int own_pair = WarpTeam::rank() % 4;
    const int columns = params_.out.size - 2 * own_pair;
    for_own_rows(params_.out, [&](int row, int64_t offset) {
      Pair* pairs = static_cast<Pair*>(params_.out.data) + (offset >> 1) + own_pair;
#pragma unroll
      for (int n = 0; n < T::kValueSize / 8; ++n) {
        if (8 * n < columns) pairs[4 * n] = make_pair(out.values[4 * n + 2 * row], out.values[4 * n + 2 * row + 1]);
      }
    });
  }

  template <class Buffer>
  SPANATTN_DEVICE void store_through(Buffer& buffer, const Rows& out) const {
#pragma unroll
    for (int first = 0; first < T::kValueSize / kPanelColumns; first += Buffer::kPanels) {
      ptx::await_stores_read();
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4 * Buffer::kPanels; ++step) {
        uint32_t matrix[4];
        out.template round_step<T::kElement>(4 * first + step, matrix);
        ptx::store_matrix(buffer.matrix_address(0, step), matrix);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (WarpTeam::rank() == 0) {
#pragma unroll
        for (int panel = 0; panel < Buffer::kPanels; ++panel) {
          ptx::tma_store(params_.out_map, tokens_.box(first + panel, kWarpRows), buffer.address(panel));
        }
        ptx::commit_stores();
      }
    }
  }

  const ForwardParams& params_;
  Tokens tokens_;
};

}  // namespace spanattn::sm90

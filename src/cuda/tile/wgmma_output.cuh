// Writing one warp's 16 rows of a job through shared memory. No barrier wider than the warp is needed.
#pragma once

#include "cuda/tile/row_output.cuh"
#include "cuda/tile/wgmma_tiles.cuh"

namespace spanattn::sm90 {

template <class T>
using OutTile = SharedTile<kWarpRows, greater(T::kOutPanels, 1) * kPanelColumns>;

template <class T>
class WarpOutput : public cuda::RowOutput<T::kValueSize> {
 public:
  using Base = cuda::RowOutput<T::kValueSize>;
  using Rows = typename Base::Rows;
  using Buffer = OutTile<T>;

  template <class Params>
  SPANATTN_DEVICE WarpOutput(const Params& params, const plan::WorkItem& item, int tile_row)
      : Base(params, item, tile_row), out_map_(params.out_map) {}

  // Fills the buffer from this panel on. Doing the first well before store() hides the wait in its fence. Returns
  // true only if it has seen all of this thread's values, and they are finite.
  SPANATTN_DEVICE static bool stage(const Rows& out, Buffer& buffer, int first_panel = 0) {
    uint32_t zeros = 0;
    if constexpr (T::kOutPanels > 0) {
      await_buffer();
#pragma unroll
      for (int step = 0; step < lesser(4 * Buffer::kPanels, T::kValueSize / 16); ++step) {
        uint32_t matrix[4];
        out.template round_step<T::kElement>(4 * first_panel + step, matrix);
        ptx::store_matrix(buffer.matrix_address(0, step), matrix);
        for (const uint32_t pair : matrix) zeros = ptx::keep_if_finite<T::kElement>(zeros, pair);
      }
    }
    return kFitsBuffer && zeros == 0;
  }

  // Whether stage() has left all of the rows, for the TMA to take.
  SPANATTN_DEVICE bool is_plain() const {
    return kFitsBuffer & (this->item_.result < 0) & (rows_.size() >= kWarpRows) &
           (params_.out.dtype != SPANATTN_FLOAT32);
  }

  // In place of store_rows(), and with none of its branches.
  SPANATTN_DEVICE void store_plain(const Buffer& buffer) const {
    publish_staged();
    send(buffer, 0);
  }

  // After stage(). Returns whether store_rest() must follow.
  template <bool kMayMerge = true>
  [[nodiscard]] SPANATTN_DEVICE bool store_rows(Rows& out, const cuda::RowTotals& totals, Buffer& buffer) const {
    if (this->is_piece()) {
      this->store_piece(out, totals);
      return false;
    }
    if (params_.out.dtype == SPANATTN_FLOAT32) {
      this->template store_wide<kMayMerge>(out, totals);
      return false;
    }
    if constexpr (T::kOutPanels == 0) {
      this->template store_narrow<T::kElement>(out);
    } else {
      store_through(buffer, out);
    }
    return true;
  }

  // What a call keeps beside 16-bit rows.
  SPANATTN_DEVICE bool has_rest() const { return params_.has(cuda::kLse) | (params_.out_residual.data != nullptr); }
  SPANATTN_DEVICE void store_rest(const Rows& out, const cuda::RowTotals& totals) const {
    this->store_lse(totals);
    this->template store_residuals<T::kElement>(out);
  }

 private:
  using Base::batch_, Base::head_, Base::lane_, Base::params_, Base::rows_;
  static constexpr bool kFitsBuffer = T::kOutPanels * kPanelColumns >= T::kValueSize;

  SPANATTN_DEVICE void store_through(Buffer& buffer, const Rows& out) const {
#pragma unroll
    for (int first = 0; first * kPanelColumns < T::kValueSize; first += Buffer::kPanels) {
      if (first > 0) stage(out, buffer, first);
      publish_staged();
      if (WarpTeam::any(rows_.size() < kWarpRows)) {
        copy_rows(buffer, first);
      } else {
        send(buffer, first);
      }
    }
  }

  SPANATTN_DEVICE void send(const Buffer& buffer, int first_panel) const {
    if (!ptx::is_elected()) return;
#pragma unroll
    for (int panel = 0; panel < Buffer::kPanels; ++panel)
      ptx::tma_store(out_map_, TilePosition{batch_, head_, rows_.begin}.box(first_panel + panel),
                     buffer.address(panel));
    ptx::commit_stores();
  }

  // Where the sequence ends inside the warp's rows, TMA would write on into the next.
  SPANATTN_DEVICE void copy_rows(const Buffer& buffer, int first_panel) const {
    constexpr int kChunks = 8 * Buffer::kPanels;  // of 16 bytes, in a row
    const int chunk = lane_ % kChunks;
    const int column = first_panel * kPanelColumns + 8 * chunk;
#pragma unroll 1
    for (int row = lane_ / kChunks; row < rows_.size() && column < params_.out.size; row += cuda::kWarpSize / kChunks) {
      const int64_t offset = params_.out.offset(batch_, rows_.begin + row, head_) + column;
      static_cast<uint4*>(params_.out.data)[offset >> 3] = buffer.chunk(row, chunk);
    }
  }

  const CUtensorMap& out_map_;
};

}  // namespace spanattn::sm90

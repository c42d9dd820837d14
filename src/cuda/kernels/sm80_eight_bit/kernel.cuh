// The 8-bit forward kernel. A block owns 128 rows, and each warp 16 or 32 of them.
//
// One stage loads while the other is read. So a step has one barrier, which says both that its own stage has landed and
// that the other is free.
#pragma once

#include "cuda/kernels/sm80_eight_bit/fp8_rows.cuh"
#include "cuda/kernels/sm80_eight_bit/int8_rows.cuh"
#include "cuda/tile/quantising.cuh"
#include "cuda/tile/row_output.cuh"

namespace spanattn::sm80 {

template <class T>
class EightBitWarp {
 public:
  SPANATTN_DEVICE EightBitWarp(const cuda::EightBitParams& params, EightBitShared<T>& shared)
      : params_(params), shared_(shared) {}

  SPANATTN_DEVICE void run() {
    job().init(params_.schedule);
    const auto note = [&](const plan::WorkItem& own) {
      if (own.tile_count == 0) return;
      const int key_head = params_.schedule.key_head(own.head);
      const int first_tile = cuda::QuantisedKeys::Tiles::first_of(params_.schedule.plan.batch, own.sequence);
      shared_.records = params_.quantised.template record<T::kHeadSize>(key_head, first_tile);
      shared_.statistics = params_.quantised.template statistics<T::kHeadSize>(key_head, own.sequence.index);
      shared_.v_offset = params_.v.offset(own.sequence.batch, 0, key_head);
    };
    while (job().take_next(params_.schedule, note)) {
      if (item().tile_count == 0) {
        unrolled<T::kFragments>([&](int m) { output(m).store_keyless(); });
        continue;
      }
      attend();
      unrolled<T::kFragments>([&](int m) { finish(m); });
    }
  }

 private:
  using Rows = std::conditional_t<T::kHasFp8, Fp8Rows<T>, Int8Rows<T>>;
  using Tile = typename T::Job::Tile;

  SPANATTN_DEVICE void attend() {
    load(0);
    unrolled<T::kFragments>([&](int m) { take_queries(m); });
    rows_ = {};
#pragma unroll 1
    for (uint32_t step = 0; step < steps(); ++step) {
      ptx::await_copies();
      ptx::sync_block();
      if (step + 1 < steps()) load(step + 1);
      job().look_ahead(static_cast<int>(step / T::kStepsATile));
      plan::CellBits visible[T::kFragments];
      const bool is_masked = WarpTeam::any(tile_of(step).tests != 0);
      const bool sees = is_masked ? find_visible(step, visible) : first_query(0) < item().region.queries.size();
      if (WarpTeam::any(sees)) rows_.attend(own_queries(), shared_.stages[step % 2], is_masked, visible);
    }
  }

  SPANATTN_DEVICE void load(uint32_t step) const {
    const Tile tile = tile_of(step);
    const auto number = static_cast<uint32_t>(tile.first_key - item().sequence.keys.begin) / cuda::kRecordKeys;
    constexpr size_t kRecordBytes = T::Record::bytes(T::kHasFp8);
    const std::byte* record = reinterpret_cast<const std::byte*>(shared_.records) + number * kRecordBytes;
    shared_.stages[step % 2].start_load(*reinterpret_cast<const typename T::Record*>(record), step % T::kStepsATile,
                                        job().rows_of(tile, params_.v, shared_.v_offset), thread());
  }

  SPANATTN_DEVICE void take_queries(int m) {
    const TokenTensor& q = params_.q;
    const Interval queries = item().region.queries;
    // Rows that do not exist repeat the last.
    const auto chunk = [&](int row, int index) {
      const int query = queries.begin + lesser(packed().query_at(row), queries.size() - 1);
      const int64_t offset = q.offset(item().sequence.batch, query, item().head + packed().head_at(row));
      return 8 * index < q.size ? __ldg(static_cast<const uint4*>(q.data) + offset / 8 + index) : uint4{};
    };
    const cuda::RowValues scales = cuda::quantise_queries<T::kElement, T::kHeadSize>(
        first_row(m), chunk, shared_.statistics->key_means, shared_.q, shared_.mean_scores);
    const int lane = ptx::lane_afresh();
    if (lane % 4 >= 2) return;
    shared_.query_units[first_row(m) + lane / 4 + 8 * (lane % 2)] =
        (lane % 2 == 0 ? scales[0] : scales[1]) * (Rows::kUnitsABinade * params_.scale.base2);
  }

  // Returns whether the thread has any.
  SPANATTN_DEVICE bool find_visible(uint32_t step, plan::CellBits (&visible)[T::kFragments]) const {
    constexpr int kStepBits = T::kStepKeys / 4;
    uint32_t sees = 0;
#pragma unroll 1
    for (int m = 0; m < T::kFragments; ++m) {
      plan::CellBits cells = visible_cells(params_.schedule, item(), job().visit(tile_of(step)), first_query(m));
      for (uint32_t& bits : cells.rows) bits = bits >> step % T::kStepsATile * kStepBits & low_bits(kStepBits);
      unrolled<T::kFragments>([&](int own) { visible[own] = own == m ? cells : visible[own]; });
      sees |= cells.rows[0] | cells.rows[1];
    }
    return sees != 0;
  }

  SPANATTN_DEVICE void finish(int m) {
    const float* mean_scores = shared_.mean_scores + first_row(m) + ptx::lane_afresh() / 4;
    const cuda::RowTotals totals = rows_.finish(m, {mean_scores[0], mean_scores[8]}, *shared_.statistics);
    const auto to = output(m);
    if (to.is_piece()) return to.store_piece(rows_.out(m), totals);
    if (params_.out.dtype == SPANATTN_FLOAT32) return to.store_wide(rows_.out(m), totals);
    to.template store_narrow<T::kElement>(rows_.out(m));
    to.store_lse(totals);
  }

  SPANATTN_DEVICE cuda::RowOutput<T::kValueSize> output(int m) const { return {params_, item(), first_row(m)}; }
  SPANATTN_DEVICE typename T::Job& job() const { return shared_.job; }
  SPANATTN_DEVICE const plan::WorkItem& item() const { return job().item(); }
  SPANATTN_DEVICE uint32_t steps() const { return item().tile_count * T::kStepsATile; }
  SPANATTN_DEVICE Tile tile_of(uint32_t step) const { return job().tile(static_cast<int>(step / T::kStepsATile)); }
  SPANATTN_DEVICE WarpQueries own_queries() const {
    return {shared_.q + first_row(0) * T::kHeadSize, shared_.query_units + first_row(0)};
  }
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh(); }
  SPANATTN_DEVICE static int first_row(int m) { return (thread() / cuda::kWarpSize * T::kFragments + m) * kWarpRows; }
  SPANATTN_DEVICE const plan::PackedHeads& packed() const { return params_.schedule.packed; }
  SPANATTN_DEVICE int first_query(int m) const { return packed().query_at(first_row(m)); }

  const cuda::EightBitParams& params_;
  EightBitShared<T>& shared_;
  Rows rows_;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    eight_bit_attention(const __grid_constant__ cuda::EightBitParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  EightBitWarp<T>(params, *reinterpret_cast<EightBitShared<T>*>(memory)).run();
}

template <spanattn_dtype kDtype, const EightBitConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = EightBitTraits<kDtype, kConfig>;
  return Traits::template image<EightBitShared<Traits>>(eight_bit_attention<Traits>,
                                                        cuda::launch_as_given<cuda::EightBitParams>);
}

}  // namespace spanattn::sm80

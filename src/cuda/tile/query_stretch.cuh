// What comes before and after the backward products, for one warp's queries: their statistics, and clearing and
// rounding the sums of their dQ.
#pragma once

#include <cmath>
#include <cstddef>
#include <numbers>

#include "core/residuals.hpp"
#include "cuda/support/backward_rows.hpp"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::cuda {

// By a whole warp, for up to 256 queries.
SPANATTN_DEVICE void note_written(const QueryRows& rows, int batch, int head, plan::Interval queries) {
  const int64_t first_query = (queries.begin / kWarpRows + int64_t{ptx::lane_afresh()}) * kWarpRows;
  if (first_query >= queries.end) return;
  const auto first = static_cast<int>(first_query);
  atomicOr(rows.written_at(batch, head, first), stretch_members(queries, first));
}

// Some of 16 consecutive queries of one head. Every method is by a whole warp. With `kStreams`, L2 gives up the lines
// that it touches before any others.
template <ptx::Element kElement, bool kStreams = false>
class QueryStretch {
  static constexpr int kDtype = dtype_of(kElement);

 public:
  static constexpr float kUnit = probability_unit(kDtype);

  // `members` has a bit for each query to work on.
  SPANATTN_DEVICE QueryStretch(const QueryRows& rows, int batch, int head, int first_query, uint32_t members)
      : rows_(rows), batch_(batch), head_(head), first_query_(first_query), members_(members) {}

  // Of the eight lanes that read four rows, the first four each end with one.
  SPANATTN_DEVICE static int lane_of(int row) { return row % 4 * 8 + row / 4; }

  // Each member's are in its lane_of(). The other lanes get those of a row that saw no key.
  SPANATTN_DEVICE RowStatistics statistics(const RowSources& from) const {
    const int query = first_query_ + own_row();
    RowStatistics row{.offset = -INFINITY};
    float dlse = 0;
    float tail = 0;
    if (has(own_row())) {
      row = reference_of(from, query);
      row.excess = number_in(from.weight_excess, query);
      dlse = number_in(from.dlse, query);
      tail = dot_of_tail(from, query);
    }
    row.delta = kUnit * ((dot_of_own_row(from) + tail) / (1 + row.excess) - dlse);
    row.offset -= kBinades;
    // Such a row has no gradient, whatever came for it.
    return row.offset == -INFINITY ? RowStatistics{.offset = INFINITY} : row;
  }

  SPANATTN_DEVICE void prepare(const RowSources& from) const {
    clear_sums();
    const RowStatistics row = statistics(from);
    if (has(own_row())) rows_.statistics[rows_.index(batch_, head_, first_query_ + own_row())] = row;
  }

  // Without sums, the dQ is zero.
  template <DqLayout kLayout, bool kMayAccumulate = true>
  SPANATTN_DEVICE void round(const DqTarget& to) const {
    constexpr bool kIsInFours = kLayout == DqLayout::kFours;
    constexpr int kQuadsARow = kIsInFours ? 1 : kLayout == DqLayout::kSixteens ? 4 : 8;  // in a slab
    const TokenTensor& dq = to.tensor;
    const bool is_wide = dq.dtype == SPANATTN_FLOAT32;
    const int element_bytes = is_wide ? 4 : 2;
    const int64_t row_bytes = dq.token_stride * element_bytes;
    // A lane takes one quad of every other row.
    const int query = first_query_ + lane_ / 16;
#pragma unroll 1
    for (int first = 0; first < dq.size; first += kPanelColumns) {
      const int quad = first / 4 + lane_ % 16;
      const int column = kIsInFours ? 4 * quad : 16 * (quad / 4) + 8 * (quad % 2) + 2 * (quad & 2);
      const uint32_t read = rows_.width > 0 ? members_ >> lane_ / 16 : 0;
      const uint32_t written = column < dq.size ? members_ >> lane_ / 16 : 0;
      // Lanes past the sums repeat others' reads, which takes fewer registers than a condition.
      const float4* from = quad_of<kLayout>(query, column < rows_.columns ? quad : quad & ~8);
      std::byte* place = static_cast<std::byte*>(dq.data) + (dq.offset(batch_, query, head_) + column) * element_bytes;
      float4 sums[kWarpRows / 2] = {};
      float4 held[kWarpRows / 2] = {};
#pragma unroll
      for (int row = 0; row < kWarpRows; row += 2) {
        if ((read >> row & 1) != 0) sums[row / 2] = load(from + row * kQuadsARow);
      }
#pragma unroll
      for (int row = 0; row < kWarpRows && kMayAccumulate && to.accumulates; row += 2) {
        if ((written >> row & 1) != 0) held[row / 2] = *reinterpret_cast<const float4*>(place + row * row_bytes);
      }
#pragma unroll
      for (int row = 0; row < kWarpRows; row += 2, place += 2 * row_bytes) {
        const float4 own = in_order(sums[row / 2], kIsInFours);
        const float4 start = held[row / 2];
        const float4 values{fmaf(to.scale, own.x, start.x), fmaf(to.scale, own.y, start.y),
                            fmaf(to.scale, own.z, start.z), fmaf(to.scale, own.w, start.w)};
        if ((written >> row & 1) == 0) continue;
        if (is_wide) {
          store(reinterpret_cast<float4*>(place), values);
        } else {
          store(reinterpret_cast<uint2*>(place),
                {ptx::pack<kElement>(values.x, values.y), ptx::pack<kElement>(values.z, values.w)});
        }
      }
    }
  }

 private:
  static constexpr int kBinades = probability_binades(kDtype);
  static constexpr int kChunk = 8;  // columns in 16 bytes

  template <class Value>
  SPANATTN_DEVICE static Value load(const Value* from) {
    return kStreams ? __ldcs(from) : *from;
  }
  template <class Value>
  SPANATTN_DEVICE static void store(Value* to, Value value) {
    if constexpr (kStreams) {
      __stcs(to, value);
    } else {
      *to = value;
    }
  }

  SPANATTN_DEVICE int own_row() const { return lane_ / 8 + 4 * (lane_ % 8); }
  SPANATTN_DEVICE bool has(int row) const { return (members_ >> row & 1) != 0; }

  template <class Value>
  SPANATTN_DEVICE const Value* in(const TokenTensor& tensor, int query) const {
    return static_cast<const Value*>(tensor.data) + tensor.offset(batch_, query, head_);
  }

  // 0 if the call lacks the tensor.
  SPANATTN_DEVICE float number_in(const TokenTensor& tensor, int query) const {
    return tensor.data == nullptr ? 0 : *in<float>(tensor, query);
  }

  // The offset and the peak.
  SPANATTN_DEVICE RowStatistics reference_of(const RowSources& from, int query) const {
    constexpr float kLargestLse = 512;  // whose rounding is far below that of a 16-bit probability
    const bool is_one = from.peak_factor.unless != nullptr && *from.peak_factor.unless != 0;
    if (from.lse_parts.data != nullptr) {
      const auto* parts = in<float>(from.lse_parts, query);
      return {.offset = parts[from.lse_parts.element_stride],
              .peak = (is_one ? 1 : from.peak_factor.of_saved) * parts[0]};
    }
    const float lse = *in<float>(from.lse, query);
    const float to_score = is_one ? 1 : from.peak_factor.to_score;
    const float quotient = lse / to_score;
    const float peak = fabsf(lse) > kLargestLse && isfinite(quotient) ? quotient : 0;
    return {.offset = (fmaf(-peak, to_score, lse) + number_in(from.lse_residual, query)) * std::numbers::log2e_v<float>,
            .peak = peak};
  }

  // Of the low or the high halves.
  SPANATTN_DEVICE static float product(uint32_t out, int residual, uint32_t dout, bool high) {
    return with_residual(ptx::unpack<kElement>(out, high), residual, kDtype) * ptx::unpack<kElement>(dout, high);
  }

  // dout . out, over whole chunks.
  SPANATTN_DEVICE float dot_of_own_row(const RowSources& from) const {
    constexpr int kPasses = kWarpRows / 4;
    float dots[kPasses] = {};
#pragma unroll 1
    for (int first = 0; first < from.out.size; first += kPanelColumns) {
      const int column = first + kChunk * (lane_ % 8);
      const uint32_t read = column + kChunk <= from.out.size ? members_ >> lane_ / 8 : 0;
      const auto* outs = in<uint16_t>(from.out, first_query_ + lane_ / 8) + column;
      const auto* douts = in<uint16_t>(from.dout, first_query_ + lane_ / 8) + column;
      const auto* residuals = in<int8_t>(from.out_residual, first_query_ + lane_ / 8) + column;
      uint4 out[kPasses] = {};
      uint4 dout[kPasses] = {};
      uint2 lost[kPasses] = {};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if ((read >> 4 * pass & 1) != 0) {
          out[pass] = load(reinterpret_cast<const uint4*>(outs));
          dout[pass] = load(reinterpret_cast<const uint4*>(douts));
          if (from.out_residual.data != nullptr) lost[pass] = load(reinterpret_cast<const uint2*>(residuals));
        }
        outs += 4 * from.out.token_stride;
        douts += 4 * from.dout.token_stride;
        residuals += 4 * from.out_residual.token_stride;
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t left[] = {out[pass].x, out[pass].y, out[pass].z, out[pass].w};
        const uint32_t right[] = {dout[pass].x, dout[pass].y, dout[pass].z, dout[pass].w};
#pragma unroll
        for (int n = 0; n < kChunk; ++n) {
          const auto residual = static_cast<int8_t>((n < 4 ? lost[pass].x : lost[pass].y) >> 8 * (n % 4));
          dots[pass] += product(left[n / 2], residual, right[n / 2], n % 2 != 0);
        }
      }
    }
    float own = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2)
        dots[pass] += __shfl_xor_sync(kAllLanes, dots[pass], distance);
      if (lane_ % 8 == pass) own = dots[pass];
    }
    return own;
  }

  SPANATTN_DEVICE float dot_of_tail(const RowSources& from, int query) const {
    float dot = 0;
#pragma unroll 1
    for (int column = from.out.size & -kChunk; column < from.out.size; ++column) {
      const int residual = from.out_residual.data == nullptr ? 0 : in<int8_t>(from.out_residual, query)[column];
      dot += product(in<uint16_t>(from.out, query)[column], residual, in<uint16_t>(from.dout, query)[column], false);
    }
    return dot;
  }

  // In every layout a slab holds some fours of columns for one query after another.
  SPANATTN_DEVICE void clear_sums() const {
    const int quad_bits = rows_.layout == DqLayout::kSlabs ? 3 : rows_.layout == DqLayout::kSixteens ? 2 : 0;
    const int quads = kWarpRows << quad_bits;  // of the stretch in a slab
    auto* sums = reinterpret_cast<float4*>(rows_.dq_sums + rows_.index(batch_, head_, 0) * rows_.width) +
                 (int64_t{first_query_} << quad_bits);
#pragma unroll 1
    for (int slab = lane_ / quads; slab < rows_.columns / 4 >> quad_bits; slab += greater(kWarpSize / quads, 1)) {
      for (int first = 0; first < quads; first += kWarpSize) {
        const int quad = first + lane_ % quads;
        if (has(quad >> quad_bits)) store(sums + (int64_t{slab} * rows_.queries << quad_bits) + quad, {});
      }
    }
  }

  // Four of the sums. Two neighbouring quads hold two fours of consecutive columns, mixed.
  template <DqLayout kLayout>
  SPANATTN_DEVICE const float4* quad_of(int query, int quad) const {
    const int column = quad / 4 * 16;
    if constexpr (kLayout == DqLayout::kFours)
      return reinterpret_cast<float4*>(rows_.dq_four(rows_.index(batch_, head_, 0), query, quad / 2 * 8 + quad % 2));
    const float* sixteen = kLayout == DqLayout::kSixteens ? rows_.dq_slab<16>(batch_, head_, query, column)
                                                          : rows_.dq_slab(batch_, head_, query, column) +
                                                                QueryRows::sixteen_at(quad / 4 % 2, query);
    return reinterpret_cast<const float4*>(sixteen) + quad % 4;
  }

  // Two lanes trade halves of their quads.
  SPANATTN_DEVICE float4 in_order(float4 quad, bool is_in_fours) const {
    const bool is_odd = lane_ % 2 != 0;
    const float2 taken{__shfl_xor_sync(kAllLanes, is_odd ? quad.x : quad.z, 1),
                       __shfl_xor_sync(kAllLanes, is_odd ? quad.y : quad.w, 1)};
    const float2 even = is_odd ? taken : float2{quad.x, quad.y};
    const float2 odd = is_odd ? float2{quad.z, quad.w} : taken;
    return is_in_fours ? float4{even.x, odd.x, even.y, odd.y} : float4{even.x, even.y, odd.x, odd.y};
  }

  const QueryRows& rows_;
  int batch_;
  int head_;
  int first_query_;
  uint32_t members_;
  int lane_ = ptx::lane_afresh();
};

}  // namespace spanattn::cuda

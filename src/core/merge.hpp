// Merging partial results over disjoint keys. The host and a GPU's threads run the same function.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "core/dtypes.hpp"
#include "core/problem.hpp"
#include "core/residuals.hpp"

namespace spanattn {

// A TokenTensor without its shape, so that many fit in a kernel's parameters.
struct StridedRows {
  const void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t element_stride = 0;
};

struct Merging {
  int count = 0;
  int dtype = SPANATTN_ABSENT;  // of the outs
  StridedRows outs[SPANATTN_MOST_MERGED];
  StridedRows lses[SPANATTN_MOST_MERGED];
  TokenTensor out, lse, out_residual;
};

// One query of one head.
class MergedRow {
 public:
  SPANATTN_HD MergedRow(const Merging& merging, int64_t row) : merging_(merging) {
    const int64_t flat_token = row / merging.out.heads;
    head_ = static_cast<int>(row - flat_token * merging.out.heads);
    batch_ = static_cast<int>(flat_token) / merging.out.tokens;
    token_ = static_cast<int>(flat_token) % merging.out.tokens;
    for (int n = 0; n < merging.count; ++n) peak_ = fmaxf(peak_, *in<float>(merging.lses[n]));
  }

  // Writes up to kWidth columns, and with the first of the row its lse. kIsAligned promises that all kWidth exist, and
  // lie side by side at a multiple of 16 bytes in every tensor (8 in the residual).
  template <class From, class To, int kWidth, bool kIsAligned>
  SPANATTN_HD void write(int column) const {
    const int width = kIsAligned ? kWidth : lesser(kWidth, merging_.out.size - column);
    float sums[kWidth] = {};
    float total = 0;
    for (int n = 0; n < merging_.count; ++n) {
      const float lse = *in<float>(merging_.lses[n]);
      if (lse == -INFINITY) continue;  // its out may hold anything
      const float weight = expf(lse - peak_);
      total += weight;
      const int64_t stride = kIsAligned ? 1 : merging_.outs[n].element_stride;
      add<From, kWidth, kIsAligned>(in<From>(merging_.outs[n]) + column * stride, stride, width, weight, sums);
    }
    const float share = total == 0 ? 0 : 1 / total;
    const int64_t stride = kIsAligned ? 1 : merging_.out.element_stride;
    To* target = static_cast<To*>(merging_.out.data) + merging_.out.offset(batch_, token_, head_) + column * stride;
    if constexpr (kIsAligned) {
      Pack<To, kWidth> pack;
      for (int e = 0; e < kWidth; ++e) pack.values[e] = rounded<To>(sums[e] * share);
      *reinterpret_cast<Pack<To, kWidth>*>(target) = pack;
    } else {
      for (int e = 0; e < kWidth; ++e) {
        if (e < width) target[e * stride] = rounded<To>(sums[e] * share);
      }
    }
    if constexpr (sizeof(To) == 2) {
      if (merging_.out_residual.data != nullptr) write_residuals<To, kWidth, kIsAligned>(column, width, sums, share);
    }
    if (column == 0)
      static_cast<float*>(merging_.lse.data)[merging_.lse.offset(batch_, token_, head_)] = peak_ + logf(total);
  }

 private:
  template <class Value, int kWidth>
  struct alignas(sizeof(Value) == 1 ? 8 : 16) Pack {
    Value values[kWidth];
  };

  template <class To, int kWidth, bool kIsAligned>
  SPANATTN_HD void write_residuals(int column, int width, const float (&sums)[kWidth], float share) const {
    const TokenTensor& to = merging_.out_residual;
    int8_t* target = static_cast<int8_t*>(to.data) + to.offset(batch_, token_, head_) + column * to.element_stride;
    Pack<int8_t, kWidth> pack;
    for (int e = 0; e < kWidth; ++e) {
      const float exact = sums[e] * share;
      pack.values[e] =
          static_cast<int8_t>(residual_of(exact, static_cast<float>(rounded<To>(exact)), merging_.out.dtype));
      if (!kIsAligned && e < width) target[e * to.element_stride] = pack.values[e];
    }
    if constexpr (kIsAligned) *reinterpret_cast<Pack<int8_t, kWidth>*>(target) = pack;
  }

  template <class From, int kWidth, bool kIsAligned>
  SPANATTN_HD static void add(const From* source, int64_t stride, int width, float weight, float (&sums)[kWidth]) {
    if constexpr (kIsAligned) {
      const auto pack = *reinterpret_cast<const Pack<From, kWidth>*>(source);
      for (int e = 0; e < kWidth; ++e) sums[e] += weight * static_cast<float>(pack.values[e]);
    } else {
      for (int e = 0; e < kWidth; ++e) {
        if (e < width) sums[e] += weight * static_cast<float>(source[e * stride]);
      }
    }
  }

  template <class Value>
  [[nodiscard]] SPANATTN_HD const Value* in(const StridedRows& rows) const {
    return static_cast<const Value*>(rows.data) + batch_ * rows.batch_stride + token_ * rows.token_stride +
           head_ * rows.head_stride;
  }

  const Merging& merging_;
  int batch_, token_, head_;
  float peak_ = -INFINITY;
};

// Whether MergedRow::write may be told so for this width.
inline bool is_aligned(const Merging& merging, int width) {
  const auto fits = [](const auto& rows, int dtype) {
    const int64_t per_pack = dtype == SPANATTN_FLOAT32 ? 4 : 8;
    return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.element_stride == 1 &&
           (rows.batch_stride | rows.token_stride | rows.head_stride) % per_pack == 0;
  };
  return merging.out.size > 0 && merging.out.size % width == 0 && fits(merging.out, merging.out.dtype) &&
         (merging.out_residual.data == nullptr || fits(merging.out_residual, SPANATTN_INT8)) &&
         std::ranges::all_of(std::span(merging.outs, merging.count),
                             [&](const StridedRows& rows) { return fits(rows, merging.dtype); });
}

// Calls `visit` with a value of the outs' type and one of the result's.
template <class Visit>
void with_merged_types(const Merging& merging, const Visit& visit) {
  const auto with_type = [](int dtype, const auto& then) {
    if (dtype == SPANATTN_BFLOAT16) return then(Bfloat16{});
    if (dtype == SPANATTN_FLOAT16) return then(Float16{});
    if (dtype == SPANATTN_FLOAT32) return then(float{});
    refuse_dtype(dtype);
  };
  with_type(merging.dtype, [&](auto from) { with_type(merging.out.dtype, [&](auto to) { visit(from, to); }); });
}

}  // namespace spanattn

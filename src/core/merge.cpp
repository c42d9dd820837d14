#include "core/merge.hpp"

#include <omp.h>

#include <algorithm>
#include <span>

namespace spanattn {

bool is_aligned(const Merging& merging, int width) {
  const auto fits = [](const auto& rows, int dtype) {
    const int64_t per_pack = dtype == SPANATTN_FLOAT32 ? 4 : 8;
    return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.element_stride == 1 &&
           (rows.batch_stride | rows.token_stride | rows.head_stride) % per_pack == 0;
  };
  return merging.out.size > 0 && merging.out.size % width == 0 && fits(merging.out, merging.out.dtype) &&
         std::ranges::all_of(std::span(merging.outs, merging.count),
                             [&](const StridedRows& rows) { return fits(rows, merging.dtype); });
}

void merge_on_host(const Merging& merging, int threads) {
  constexpr int kWidth = 32;
  constexpr int64_t kRowsWorthAThread = 1024;
  const bool is_packed = is_aligned(merging, kWidth);
  const int64_t rows = merging.out.vectors();
  threads = clamp_to(rows / kRowsWorthAThread, 1, threads > 0 ? threads : omp_get_max_threads());
  with_merged_types(merging, [&]<class From, class To>(From, To) {
#pragma omp parallel for num_threads(threads)
    for (int64_t index = 0; index < rows; ++index) {
      const MergedRow row(merging, index);
      for (int64_t column = 0; column < std::max(merging.out.size, 1); column += kWidth) {
        if (is_packed) {
          row.write<From, To, kWidth, true>(static_cast<int>(column));
        } else {
          row.write<From, To, kWidth, false>(static_cast<int>(column));
        }
      }
    }
  });
}

}  // namespace spanattn

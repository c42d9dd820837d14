// What a call does to its scores besides scaling and masking them, as every back end receives it.
#pragma once

#include "core/dropout.hpp"
#include "plan/geometry.hpp"

namespace spanattn {

// [rows, heads] of any floating dtype. One row serves every index.
struct HeadTable {
  const void* data = nullptr;
  int dtype = SPANATTN_ABSENT;
  int rows = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] SPANATTN_HD float at(int row, int head) const {
    return with_floats(data, dtype, [&](const auto* values) {
      return static_cast<float>(values[row * row_stride + head * head_stride]);
    });
  }
};

// The bias, or an additive dense mask. Neither pass transposes it.
struct Addend {
  CellTensor values;
  bool is_mask = false;  // then it is zero in every tile that the plan does not mark with kTestPattern
  // Null unless wanted. Contiguous float32, summed over the axes that the addend is shared over.
  CellTensor gradient;
  int64_t gradient_size = 0;
};

struct ScoreOptions {
  static constexpr int kMaxAddends = 1 + plan::kMaxDenseMasks;

  float softcap = 0;
  int addend_count = 0;
  Addend addends[kMaxAddends];  // the bias comes first
  HeadTable alibi_slopes;       // a row for each plan::Sequence::index
  HeadTable sinks;
  Dropout dropout;

  [[nodiscard]] SPANATTN_HD bool has_bias() const { return addend_count > 0 && !addends[0].is_mask; }
};

}  // namespace spanattn

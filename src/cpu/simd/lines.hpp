// Many vectors of one tensor, to be moved together.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/line.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

class Lines {
 public:
  // `line_of(n)` is a line of that tensor, or an empty one. There are at most kTileRows.
  template <class LineOf>
  SPANATTN_INLINE Lines(const TokenTensor& tensor, int count, const LineOf& line_of) : tensor_(tensor), count_(count) {
    for (int n = 0; n < count; ++n) {
      const Line line = line_of(n);
      offsets_[n] = line.offset;
      sizes_[n] = line.size;
    }
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int size() const { return tensor_.size; }

  // Calls `use(line_of)` with the usual dtypes and stride as constants. Testing them for each line would take longer
  // than moving a small head. The caller must be flattened.
  template <class Use>
  SPANATTN_INLINE void specialise(const Use& use) const {
    const auto use_as = [&](int dtype, int64_t stride) {
      use([=, this, data = tensor_.data](int n) { return Line{data, dtype, sizes_[n], offsets_[n], stride}; });
    };
    if (tensor_.element_stride == 1) {
      if (tensor_.dtype == SPANATTN_FLOAT32) return use_as(SPANATTN_FLOAT32, 1);
      if (tensor_.dtype == SPANATTN_BFLOAT16) return use_as(SPANATTN_BFLOAT16, 1);
      if (tensor_.dtype == SPANATTN_FLOAT16) return use_as(SPANATTN_FLOAT16, 1);
    }
    use_as(tensor_.dtype, tensor_.element_stride);
  }

 private:
  const TokenTensor& tensor_;
  int count_;
  int64_t offsets_[kTileRows];
  int sizes_[kTileRows];
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

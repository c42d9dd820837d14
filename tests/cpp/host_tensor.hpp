// Tensors in every layout that the C ABI allows, each in an allocation of just its size, for AddressSanitizer to guard.
#pragma once

#include <spanattn/spanattn.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "plan/numbers.hpp"

namespace spanattn::testing {

// Chooses a number from the first to the second: at random, or as a fuzzer's bytes say.
using Pick = std::function<int64_t(int64_t, int64_t)>;
using Shape = std::vector<int64_t>;
using Index = std::array<int64_t, 4>;

class HostTensor {
 public:
  // All its bits start as ones, which are NaN. Its axes may lie in any order, with gaps, backwards or broadcast.
  HostTensor(int dtype, const Shape& shape, const Pick& pick, bool may_broadcast)
      : view_{.dtype = dtype, .rank = static_cast<int32_t>(shape.size())} {
    std::ranges::copy(shape, view_.shape);
    std::array order{3, 2, 1, 0};
    const bool is_plain = pick(0, 1) == 0;
    if (!is_plain) std::swap(order[pick(0, 3)], order[pick(0, 3)]);
    int64_t span = 1;
    int64_t first = 0;
    for (const int axis : order) {
      if (axis >= view_.rank) continue;
      const int64_t form = is_plain ? 0 : pick(0, 7);
      const int64_t stride = form == 1 && may_broadcast ? 0 : span + (form == 2 ? pick(1, 3) : 0);
      const int64_t reach = stride * std::max<int64_t>(shape[axis] - 1, 0);
      view_.strides[axis] = form == 3 ? -stride : stride;
      first += form == 3 ? reach : 0;
      span += reach;
    }
    if (std::ranges::count(shape, 0) > 0) return;
    bytes_.assign(span * width(), 0xFF);
    view_.data = &bytes_[first * width()];
  }
  HostTensor(const HostTensor&) = delete;
  HostTensor& operator=(const HostTensor&) = delete;
  ~HostTensor() = default;

  [[nodiscard]] const spanattn_tensor& view() const { return view_; }
  [[nodiscard]] const std::vector<uint8_t>& bytes() const { return bytes_; }

  void clear() { std::ranges::fill(bytes_, 0xFF); }

  // A copy in which no two elements are neighbours.
  [[nodiscard]] std::unique_ptr<HostTensor> with_gaps() const {
    const Pick gaps = [](int64_t, int64_t highest) { return std::min<int64_t>(highest, 2); };
    auto copy = std::make_unique<HostTensor>(view_.dtype, Shape(view_.shape, view_.shape + view_.rank), gaps, false);
    for_each_index([&](const Index& index) { std::memcpy(copy->address(index), address(index), width()); });
    return copy;
  }

  // An index along an axis of size 1 is ignored.
  [[nodiscard]] double at(const Index& index) const {
    return with_floats(address(index), view_.dtype, [](const auto* value) { return static_cast<float>(*value); });
  }

  template <class Visit>
  void for_each_index(const Visit& visit) const {
    if (bytes_.empty()) return;
    for (Index index{};;) {
      visit(index);
      int axis = view_.rank - 1;
      for (; axis >= 0 && ++index[axis] == view_.shape[axis]; --axis) index[axis] = 0;
      if (axis < 0) return;
    }
  }

  // Integers as they are; floating numbers in 32nds, which from -256 to 256 every dtype holds exactly.
  template <class Next>
  void fill(const Next& next) {
    for_each_index([&](const Index& index) {
      const uint64_t bits = encoded(next());
      std::memcpy(address(index), &bits, width());
    });
  }

 private:
  [[nodiscard]] int width() const {
    constexpr std::array kWidths{1, 2, 2, 4, 8, 4, 8, 1};
    return kWidths.at(view_.dtype);
  }

  [[nodiscard]] uint8_t* address(const Index& index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < view_.rank; ++axis) offset += index[axis] % view_.shape[axis] * view_.strides[axis];
    return static_cast<uint8_t*>(view_.data) + offset * width();
  }

  [[nodiscard]] uint64_t encoded(int64_t number) const {
    const float value = static_cast<float>(number) / 32;
    const auto bits = std::bit_cast<uint32_t>(value);
    switch (view_.dtype) {
      case SPANATTN_BFLOAT16: return bits >> 16;
      case SPANATTN_FLOAT16: return (bits >> 16 & 0x8000) | std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112F) >> 13;
      case SPANATTN_FLOAT32: return bits;
      case SPANATTN_FLOAT64: return std::bit_cast<uint64_t>(double{value});
      default: return number;
    }
  }

  spanattn_tensor view_;
  std::vector<uint8_t> bytes_;
};

}  // namespace spanattn::testing

#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/host_device.hpp"

namespace spanattn {

// Carves arrays out of the caller's memory. Over null it only measures, so one function gives a layout and its size.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(void* memory) : memory_(static_cast<std::byte*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const size_t offset = used_;
    used_ += ceil_div(static_cast<size_t>(count) * sizeof(T), kAlignment) * kAlignment;
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::byte* memory_;
  size_t used_ = 0;
};

}  // namespace spanattn

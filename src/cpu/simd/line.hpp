// Reading and writing the caller's tensors, whatever their dtypes and strides.
#pragma once

#include "core/problem.hpp"
#include "core/residuals.hpp"
#include "cpu/simd/halves.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

inline constexpr int kCacheLine = 64;

// A head's vector, or a stretch of a bias. Past its end it reads as zeros, and writes are dropped.
struct Line {
  void* data = nullptr;
  int dtype = SPANATTN_FLOAT32;
  int size = 0;
  int64_t offset = 0;
  int64_t stride = 0;

  SPANATTN_INLINE static Line of(const TokenTensor& tensor, int batch, int token, int head) {
    return {tensor.data, tensor.dtype, tensor.size, tensor.offset(batch, token, head), tensor.element_stride};
  }

  [[nodiscard]] SPANATTN_INLINE Line slice(int first, int most) const {
    return {data, dtype, clamp_to(size - first, 0, most), offset + first * stride, stride};
  }

  SPANATTN_INLINE void prefetch() const {
    if (stride != 1 || size == 0) return;
    const int width = dtype == SPANATTN_FLOAT64 ? 8 : dtype == SPANATTN_FLOAT32 ? 4 : 2;
    const char* first = static_cast<const char*>(data) + offset * width;
    for (int byte = 0; byte < size * width; byte += kCacheLine) __builtin_prefetch(first + byte, 0, 2);
  }

  // The elements from `first` on, as they are stored.
  template <class Vector, class Element>
  [[nodiscard]] SPANATTN_INLINE Vector stored(int first) const {
    constexpr int kCount = sizeof(Vector) / sizeof(Element);
    if (stride == 1 && first + kCount <= size) [[likely]] {
      return load<Vector>(address<Element>(first));
    }
#if defined(__AVX512BW__) && SPANATTN_LANES == 16
    if (stride == 1) return load_part<Vector>(address<Element>(first), bytes_from<Element>(first));
#endif
    Element elements[kCount] = {};
    for (int n = 0; n < lesser(kCount, size - first); ++n) elements[n] = *address<Element>(first + n);
    return load<Vector>(elements);
  }

  [[nodiscard]] SPANATTN_INLINE Floats read(int first) const {
    if (dtype == SPANATTN_FLOAT32) return stored<Floats, float>(first);
    if (dtype == SPANATTN_BFLOAT16) return from_bfloat16(stored<Shorts, uint16_t>(first));
    if (dtype == SPANATTN_FLOAT16) return from_float16(stored<Shorts, uint16_t>(first));
    float narrowed[kLanes] = {};
    for (int n = 0; n < lesser(kLanes, size - first); ++n)
      narrowed[n] = static_cast<float>(*address<double>(first + n));
    return load(narrowed);
  }

  // Only a float32 line can be added to. With a stride of 0 it takes the sum.
  void write(int first, Floats values, bool adds) const {
    if (dtype == SPANATTN_FLOAT32) return put<float>(first, values, adds);
    put<uint16_t>(first, convert<Shorts>(dtype == SPANATTN_BFLOAT16 ? to_bfloat16(values) : to_float16(values)), false);
  }

  // These two are for a line of spanattn_call::out_residual, as core/residuals.hpp defines it.
  void write_residuals(int first, Floats exact, int out_dtype) const {
    const Floats coarse = out_dtype == SPANATTN_BFLOAT16 ? bits_as<Floats>(to_bfloat16(exact) << 16)
                                                         : from_float16(convert<Shorts>(to_float16(exact)));
    const int bit = residual_bit(out_dtype);
    const Ints steps = bits_as<Ints>(bits_as<Words>(exact) - bits_as<Words>(coarse) + (1U << (bit - 1))) >> bit;
    const Ints below = steps < INT8_MAX ? steps : Ints{} + INT8_MAX;
    put<int8_t>(first, convert<Bytes>(below > INT8_MIN ? below : Ints{} + INT8_MIN), false);
  }

  // What must be added to `out`.
  [[nodiscard]] Floats read_residuals(int first, const Line& out) const {
    const Floats coarse = out.read(first);
    const auto steps = bits_as<Words>(convert<Ints>(stored<Bytes, int8_t>(first)));
    return bits_as<Floats>(bits_as<Words>(coarse) + (steps << residual_bit(out.dtype))) - coarse;
  }

 private:
  template <class Element>
  [[nodiscard]] SPANATTN_INLINE Element* address(int index) const {
    return static_cast<Element*>(data) + (offset + index * stride);
  }

  template <class Element>
  [[nodiscard]] SPANATTN_INLINE int bytes_from(int first) const {
    return greater(size - first, 0) * static_cast<int>(sizeof(Element));
  }

  template <class Element, class Vector>
  SPANATTN_INLINE void put(int first, Vector values, bool adds) const {
    if (stride == 1 && first + kLanes <= size) [[likely]] {
      if (adds) values += load<Vector>(address<Element>(first));
      std::memcpy(address<Element>(first), &values, sizeof(values));
      return;
    }
#if defined(__AVX512BW__) && SPANATTN_LANES == 16
    if (stride == 1) {
      if (adds) values += stored<Vector, Element>(first);
      return store_part(address<Element>(first), bytes_from<Element>(first), values);
    }
#endif
    for (int n = 0; n < lesser(kLanes, size - first); ++n) {
      Element& element = *address<Element>(first + n);
      element = adds ? element + values[n] : values[n];
    }
  }
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

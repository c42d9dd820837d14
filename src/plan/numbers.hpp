// Reading and writing the caller's numbers, of any floating dtype, on host and device.
#pragma once

#include <spanattn/spanattn.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "plan/host_device.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace spanattn {

struct Bfloat16 {
  uint16_t bits;

  SPANATTN_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(uint32_t{bits} << 16);
#else
    return std::bit_cast<float>(uint32_t{bits} << 16);
#endif
  }
};

struct Float16 {
  uint16_t bits;

  SPANATTN_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t fraction = bits & 0x3FFU;
    const uint32_t exponent = bits >> 10 & 0x1FU;
    const uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + 127 - 15;
    const float magnitude = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                          : std::bit_cast<float>(wide_exponent << 23 | fraction << 13);
    return bits >> 15 == 0 ? magnitude : -magnitude;
#endif
  }
};

SPANATTN_HD float float_of(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

// It has no infinity, and one NaN of each sign.
struct E4m3 {
  static constexpr float kLargest = 448;
  uint8_t bits;

  SPANATTN_HD explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FU;
    const float value = magnitude == 0x7F ? NAN
                        : magnitude < 8   ? static_cast<float>(magnitude) * 0x1p-9F
                                          : float_of((magnitude + ((127U - 7) << 3)) << 20);
    return bits >> 7 == 0 ? value : -value;
  }

  // From two of them, each in the high byte of a half, to two float16 that are a 256th as large.
  SPANATTN_HD static uint32_t as_small_halves(uint32_t pair) {
    const uint32_t magnitudes = pair >> 1 & 0x3F803F80U;
    const uint32_t of_nan = (magnitudes + 0x00800080U) & 0x40004000U;  // the exponent's highest bit
    return (pair & 0x80008000U) | magnitudes | of_nan;
  }
};

// To the nearest, and ties to even.
template <class Number>
SPANATTN_HD Number rounded(float value) {
  return value;
}

template <>
SPANATTN_HD Bfloat16 rounded(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
SPANATTN_HD Float16 rounded(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const float magnitude = std::abs(value);
  const auto wide = std::bit_cast<uint32_t>(magnitude);
  uint32_t bits = (wide - ((127U - 15) << 23) + 0xFFF + (wide >> 13 & 1)) >> 13;
  if (magnitude < 0x1p-14F) bits = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  if (magnitude >= 0x1p16F) bits = 0x7C00;
  if (std::isnan(value)) bits = 0x7FFF;
  return {static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) | bits)};
#endif
}

// Whatever is larger becomes the largest.
template <>
SPANATTN_HD E4m3 rounded(float value) {
  if (value != value) return {0x7F};
  const float magnitude = fminf(fabsf(value), E4m3::kLargest);
  uint32_t wide = 0;
  memcpy(&wide, &magnitude, sizeof(wide));
  const uint32_t bits = magnitude < 0x1p-6F ? static_cast<uint32_t>(rintf(magnitude * 0x1p9F))
                                            : (wide - ((127U - 7) << 23) + 0x7FFFF + (wide >> 20 & 1)) >> 20;
  return {static_cast<uint8_t>((copysignf(1, value) < 0 ? 0x80 : 0) | bits)};
}

// Calls `visit` with `data` as a pointer to its floating dtype.
template <class Visit>
SPANATTN_HD auto with_floats(const void* data, int dtype, const Visit& visit) {
  if (dtype == SPANATTN_BFLOAT16) return visit(static_cast<const Bfloat16*>(data));
  if (dtype == SPANATTN_FLOAT16) return visit(static_cast<const Float16*>(data));
  if (dtype == SPANATTN_FLOAT32) return visit(static_cast<const float*>(data));
  return visit(static_cast<const double*>(data));
}

// A tensor broadcast to [batch, heads, queries, keys]. A stride is zero along an axis that it is shared over.
struct CellTensor {
  void* data = nullptr;
  int dtype = SPANATTN_ABSENT;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  [[nodiscard]] SPANATTN_HD int64_t offset(int batch, int head, int query, int key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
  [[nodiscard]] CellTensor transposed() const {
    return {data, dtype, batch_stride, head_stride, key_stride, query_stride};
  }
};

}  // namespace spanattn

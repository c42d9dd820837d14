// K and V as a cache may store them: in eight bits with scales, or in a layout of spanattn_cache_layout.
#pragma once

#include "core/problem.hpp"

namespace spanattn {

// Factors by sequence and key head. Without any, each is 1.
struct CacheScale {
  CacheScale() = default;
  explicit CacheScale(const spanattn_tensor& tensor) {
    const auto stride = [&](int axis) { return axis >= 0 && tensor.shape[axis] > 1 ? tensor.strides[axis] : 0; };
    if (tensor.dtype == SPANATTN_ABSENT || (tensor.rank > 0 && tensor.shape[0] == 0)) return;
    table = {tensor.data, tensor.dtype, 1, stride(tensor.rank - 2), stride(tensor.rank - 1)};
  }

  [[nodiscard]] SPANATTN_HD float at(int sequence, int key_head) const {
    return table.rows > 0 ? table.at(sequence, key_head) : 1;
  }

  HeadTable table;
};

enum class KeyFormat : uint8_t {
  kPlain,
  kSplit,
  kE4m3,
  // FlashMLA's two. A key is e4m3 with a scale for each group of channels, and then 64 channels of bfloat16.
  kMla656,  // 512 values, 4 float32 scales, the rest
  kMla584,  // 448 values, the rest; after a page's last token, 8 exponents for each of its tokens
};

SPANATTN_HD bool has_bytes(KeyFormat format) { return format != KeyFormat::kPlain && format != KeyFormat::kSplit; }

inline constexpr int kMlaTailChannels = 64;

// A token of either of FlashMLA's formats.
struct MlaToken {
  SPANATTN_HD MlaToken(const TokenTensor& cache, bool has_exponents, Pages::Place place)
      : has_exponents(has_exponents) {
    const uint8_t* page = static_cast<const uint8_t*>(cache.data) + place.page * cache.batch_stride;
    bytes = page + place.token * (has_exponents ? kRowBytes : cache.token_stride);
    scales = has_exponents ? page + cache.tokens * kRowBytes + int64_t{8} * place.token : bytes + channels();
  }

  // Of e4m3.
  [[nodiscard]] SPANATTN_HD int channels() const { return has_exponents ? 448 : 512; }
  SPANATTN_HD static int tail_offset(bool has_exponents) { return has_exponents ? 448 : 528; }
  [[nodiscard]] const Bfloat16* tail() const {
    return reinterpret_cast<const Bfloat16*>(bytes + tail_offset(has_exponents));
  }

  // Of the n-th 64 channels.
  [[nodiscard]] float scale(int n) const {
    return has_exponents ? power_of_two(scales[n]) : reinterpret_cast<const float*>(scales)[n / 2];
  }

  // An e8m0 is a float32's exponent, but its lowest is no zero and its highest is NaN.
  SPANATTN_HD static float power_of_two(uint32_t exponent) {
    return float_of(exponent << 23 | (exponent == 0 || exponent == 0xFF ? 1U << 22 : 0));
  }

  static constexpr int64_t kRowBytes = 576;
  const uint8_t* bytes;
  const uint8_t* scales;
  bool has_exponents;
};

struct StoredKeys {
  StoredKeys() = default;
  explicit StoredKeys(const Problem& problem)
      : format(format_of(problem)),
        values_are_in_keys(problem.values_are_in_keys()),
        k_scale(problem.call.k_scale),
        v_scale(problem.call.v_scale) {}

  KeyFormat format = KeyFormat::kPlain;
  bool values_are_in_keys = false;
  CacheScale k_scale, v_scale;

 private:
  static KeyFormat format_of(const Problem& problem) {
    if (problem.call.cache_layout == SPANATTN_SPLIT) return KeyFormat::kSplit;
    if (problem.call.cache_layout == SPANATTN_FLASH_MLA)
      return problem.k.size == 656 ? KeyFormat::kMla656 : KeyFormat::kMla584;
    return problem.k.dtype == SPANATTN_FLOAT8_E4M3FN ? KeyFormat::kE4m3 : KeyFormat::kPlain;
  }
};

}  // namespace spanattn

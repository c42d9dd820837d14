// The checks and words that all of the caller's tensors share.
#pragma once

#include <spanattn/spanattn.h>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>

#include "api/structs.hpp"
#include "core/device.hpp"
#include "core/dtypes.hpp"
#include "core/error.hpp"
#include "core/problem.hpp"
#include "plan/numbers.hpp"

namespace spanattn::api {

inline constexpr spanattn_device kHostDevice{SPANATTN_HOST, 0};

inline bool is_given(const spanattn_tensor& tensor) { return tensor.dtype != SPANATTN_ABSENT; }
inline bool is_readable(const spanattn_tensor& tensor) {
  return is_given(tensor) && tensor.device.type == SPANATTN_HOST;
}
inline bool is_unreadable(const spanattn_tensor& tensor) { return is_given(tensor) && !is_readable(tensor); }

std::string shape_text(std::span<const int64_t> shape);
std::span<const int64_t> shape_of(const spanattn_tensor& tensor);
// Its axes are the last of [batch, heads, queries, keys].
CellTensor cell_tensor(const spanattn_tensor& tensor);
// A batch of one may lack its axis, and `lse` lacks the last.
TokenTensor token_tensor(const spanattn_tensor& tensor, bool has_batch);

// A tensor with the name by which its caller knows it. Each check throws a message that starts with that name.
struct Argument {
  const char* name;
  const spanattn_tensor& tensor;

  // Also refuses negative sizes. Call it before reading the shape.
  void need_axes(int lowest, int highest, const char* layout) const;
  void need_dtype(std::initializer_list<int> dtypes) const;
  void need_floating() const { need_dtype({SPANATTN_BFLOAT16, SPANATTN_FLOAT16, SPANATTN_FLOAT32, SPANATTN_FLOAT64}); }
  void need_shape(std::span<const int64_t> shape, const char* layout) const;
  void need_integers(std::initializer_list<int64_t> shape, const char* layout) const;
  void need_broadcast_to_scores(spanattn_extent extent) const;
  void need_device(spanattn_device device) const;
  void need_data() const;
  // Floating, [(batch), tokens, heads, size], and within the limits.
  void need_tokens(bool may_be_e4m3 = false) const;
  // It broadcasts to [sequences, key heads], and the cache is e4m3.
  void need_scale_of(const spanattn_tensor& cache, int64_t sequences) const;
  // For a tensor that is written.
  void need_own_elements() const;

  [[nodiscard]] bool is_empty() const { return std::ranges::count(shape_of(tensor), 0) > 0; }
  [[nodiscard]] int64_t from_end(int axis) const { return tensor.shape[tensor.rank - axis]; }
  [[nodiscard]] std::string shape() const { return shape_text(shape_of(tensor)); }
};

}  // namespace spanattn::api

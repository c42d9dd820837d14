// Reading the caller's structs, and the checks and words that all their tensors share.
#pragma once

#include <spanattn/spanattn.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "plan/numbers.hpp"

namespace spanattn::api {

// A struct's size in the first header that had it.
template <class Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr size_t kFirstSize<spanattn_call> = offsetof(spanattn_call, dropout_seed);
template <>
inline constexpr size_t kFirstSize<spanattn_mask> = offsetof(spanattn_mask, starts_at_zero);
template <>
inline constexpr size_t kFirstSize<spanattn_gradients> = offsetof(spanattn_gradients, dbias);
template <>
inline constexpr size_t kFirstSize<spanattn_merging> = offsetof(spanattn_merging, out_residual);

// Copies a struct that may come from another version's header. Fields that it lacks are zero. Those that this library
// lacks must be zero: none is ignored.
template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  if (given == nullptr) bad_value(name, " is null");
  if (given->size < kFirstSize<Struct>) {
    bad_value(name, ".size is ", given->size, "; set it to the struct's size, ", sizeof(Struct));
  }
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  const size_t known = std::min(bytes.size(), sizeof(Struct));
  if (!std::ranges::all_of(bytes.subspan(known), [](char byte) { return byte == 0; })) {
    bad_value(name, " sets fields that this version of spanattn does not have");
  }
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

inline constexpr spanattn_device kHostDevice{SPANATTN_HOST, 0};

inline bool is_given(const spanattn_tensor& tensor) { return tensor.dtype != SPANATTN_ABSENT; }
inline bool is_readable(const spanattn_tensor& tensor) {
  return is_given(tensor) && tensor.device.type == SPANATTN_HOST;
}
inline bool is_unreadable(const spanattn_tensor& tensor) { return is_given(tensor) && !is_readable(tensor); }

const char* dtype_name(int dtype);
std::string device_name(spanattn_device device);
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
  void need_rank(int lowest, int highest, const char* layout) const;
  void need_dtype(std::initializer_list<int> dtypes) const;
  void need_floating() const { need_dtype({SPANATTN_BFLOAT16, SPANATTN_FLOAT16, SPANATTN_FLOAT32, SPANATTN_FLOAT64}); }
  void need_shape(std::span<const int64_t> shape, const char* layout) const;
  void need_integers(std::initializer_list<int64_t> shape, const char* layout) const;
  void need_broadcast_to_scores(spanattn_extent extent) const;
  void need_device(spanattn_device device) const;
  void need_data() const;
  // Floating, [(batch), tokens, heads, size], and within the limits.
  void need_tokens() const;
  // For a tensor that is written.
  void need_own_elements() const;

  [[nodiscard]] bool is_empty() const { return std::ranges::count(shape_of(tensor), 0) > 0; }
  [[nodiscard]] int64_t from_end(int axis) const { return tensor.shape[tensor.rank - axis]; }
  [[nodiscard]] std::string shape() const { return shape_text(shape_of(tensor)); }
};

}  // namespace spanattn::api

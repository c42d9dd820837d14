#include "api/views.hpp"

#include <array>

namespace spanattn::api {

std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += join(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

std::span<const int64_t> shape_of(const spanattn_tensor& tensor) {
  return std::span(tensor.shape).first(std::clamp(tensor.rank, 0, 4));
}

CellTensor cell_tensor(const spanattn_tensor& tensor) {
  // An empty tensor's data may be null, to which no offset may be added.
  const bool is_empty = Argument{"", tensor}.is_empty();
  const auto stride = [&](int from_end) {
    const int axis = tensor.rank - from_end;
    return !is_empty && axis >= 0 && tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  };
  return {tensor.data, tensor.dtype, stride(4), stride(3), stride(2), stride(1)};
}

TokenTensor token_tensor(const spanattn_tensor& tensor, bool has_batch) {
  std::array<int, 4> shape{1, 1, 1, 1};
  std::array<int64_t, 4> strides{};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    shape[axis + (has_batch ? 0 : 1)] = static_cast<int>(tensor.shape[axis]);
    strides[axis + (has_batch ? 0 : 1)] = tensor.strides[axis];
  }
  return {tensor.data, tensor.dtype, shape[0],   shape[1],   shape[2],
          shape[3],    strides[0],   strides[1], strides[2], strides[3]};
}

void Argument::need_axes(int lowest, int highest, const char* layout) const {
  if (!is_given(tensor)) bad_value(name, " is absent; it must be ", layout);
  if (tensor.rank < lowest || tensor.rank > highest) {
    bad_value(name, " has ", tensor.rank, " dimensions; it must be ", layout);
  }
  if (std::ranges::any_of(shape_of(tensor), [](int64_t size) { return size < 0; })) {
    bad_value(name, " has shape ", shape(), "; no size may be negative");
  }
}

void Argument::need_dtype(std::initializer_list<int> dtypes) const {
  if (std::ranges::find(dtypes, tensor.dtype) != dtypes.end()) return;
  std::string allowed;
  for (const int dtype : dtypes) allowed += join(allowed.empty() ? "" : " or ", dtype_name(dtype));
  bad_type(name, " is ", dtype_name(tensor.dtype), "; it must be ", allowed);
}

void Argument::need_shape(std::span<const int64_t> needed, const char* layout) const {
  const auto rank = static_cast<int>(needed.size());
  need_axes(rank, rank, layout);
  if (!std::ranges::equal(shape_of(tensor), needed)) {
    bad_value(name, " has shape ", shape(), "; it must be ", layout, " = ", shape_text(needed));
  }
}

void Argument::need_integers(std::initializer_list<int64_t> needed, const char* layout) const {
  need_dtype({SPANATTN_INT32, SPANATTN_INT64});
  need_shape(needed, layout);
}

void Argument::need_broadcast_to_scores(spanattn_extent extent) const {
  need_axes(0, 4, "broadcastable to [batch, heads, queries, keys]");
  const std::array scores{extent.batch, extent.heads, extent.queries, extent.keys};
  for (int axis = 1; axis <= tensor.rank; ++axis) {
    if (from_end(axis) != 1 && from_end(axis) != scores[4 - axis]) {
      bad_value(name, " has shape ", shape(),
                "; it must broadcast to [batch, heads, queries, keys] = ", shape_text(scores));
    }
  }
}

void Argument::need_device(spanattn_device device) const {
  if (tensor.device.type != device.type || (device.type != SPANATTN_HOST && tensor.device.index != device.index)) {
    bad_value(name, " is on ", device_name(tensor.device), "; it must be on the call's device, ", device_name(device));
  }
}

void Argument::need_data() const {
  if (tensor.data == nullptr && !is_empty() && tensor.device.type != SPANATTN_OTHER_DEVICE) {
    bad_value(name, " has shape ", shape(), " but its data is null");
  }
}

void Argument::need_tokens(bool may_be_e4m3) const {
  need_axes(3, 4, "[batch, tokens, heads, head size] or [tokens, heads, head size]");
  if (!may_be_e4m3 || tensor.dtype != SPANATTN_FLOAT8_E4M3FN) need_floating();
  if (std::ranges::max(shape_of(tensor)) > INT32_MAX ||
      (tensor.rank == 4 && tensor.shape[0] * tensor.shape[1] > plan::kMaxTokens)) {
    bad_value(name, " has shape ", shape(), "; each size, and its tokens in all, must be under 2^31");
  }
}

void Argument::need_scale_of(const spanattn_tensor& cache, int64_t sequences) const {
  if (cache.dtype != SPANATTN_FLOAT8_E4M3FN)
    bad_type(name, " is given, but the keys are ", dtype_name(cache.dtype), "; only float8_e4m3fn has scales");
  need_axes(0, 2, "broadcastable to [sequences, key heads]");
  const std::array whole{sequences, cache.shape[cache.rank - 2]};
  for (int axis = 1; axis <= tensor.rank; ++axis) {
    if (from_end(axis) != 1 && from_end(axis) != whole[2 - axis])
      bad_value(name, " has shape ", shape(), "; it must broadcast to [sequences, key heads] = ", shape_text(whole));
  }
}

void Argument::need_own_elements() const {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1 && !is_empty()) {
      bad_value(name, " has a stride of 0; each of its elements needs memory of its own");
    }
  }
}

}  // namespace spanattn::api

#include "api/options.hpp"

#include <cmath>
#include <numbers>

#include "api/option_table.hpp"
#include "api/views.hpp"

namespace spanattn::api {
namespace {

// [heads], or a matrix of such rows.
HeadTable head_table(const spanattn_tensor& tensor) {
  if (!is_given(tensor)) return {};
  const CellTensor cells = cell_tensor(tensor);
  const int rows = tensor.rank == 2 ? static_cast<int>(tensor.shape[0]) : 1;
  return {cells.data, cells.dtype, rows, cells.query_stride, cells.key_stride};
}

Dropout check_dropout(const spanattn_call& call, spanattn_device device) {
  if (is_given(call.dropout_seed)) {
    const Argument seed{"dropout_seed", call.dropout_seed};
    seed.need_dtype({SPANATTN_INT64});
    seed.need_shape(std::initializer_list<int64_t>{1}, "one number");
    seed.need_device(device);
    seed.need_data();
  }
  return {static_cast<const int64_t*>(call.dropout_seed.data),
          static_cast<uint32_t>(std::nearbyint(call.dropout_p * 0x1p16)), static_cast<float>(1 / (1 - call.dropout_p))};
}

// Returns its size.
int64_t check_float32_gradient(Argument gradient, const spanattn_tensor& tensor, spanattn_device device) {
  if (!is_given(tensor) || tensor.dtype == SPANATTN_BOOL) {
    bad_value(gradient.name, " is given, but its tensor is ", dtype_name(tensor.dtype));
  }
  gradient.need_shape(shape_of(tensor), "its tensor's shape");
  gradient.need_dtype({SPANATTN_FLOAT32});
  gradient.need_device(device);
  gradient.need_data();
  if (gradient.is_empty()) return 0;
  int64_t size = 1;
  for (int axis = tensor.rank - 1; axis >= 0; size *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && gradient.tensor.strides[axis] != size)
      bad_value(gradient.name, " must be contiguous");
  }
  return size;
}

}  // namespace

void check_options(const spanattn_call& call, const CheckedMask& mask, Problem& problem) {
  problem.options_in_use = check_option_table(problem, mask);
  ScoreOptions& options = problem.options;
  if (call.has_scale != 0 && !std::isfinite(call.scale)) bad_value("scale is ", call.scale, "; it must be finite");
  // Kernels multiply it by log2(e), in float32 unless the inputs are wider.
  if (call.has_scale != 0 && call.q.dtype != SPANATTN_FLOAT64 && std::abs(call.scale) * std::numbers::log2e > FLT_MAX)
    bad_value("scale is ", call.scale, "; its magnitude must be under 2.3e38, to be finite in float32");
  problem.scale = Scale(call.has_scale != 0 ? call.scale : 1 / std::sqrt(std::max(problem.q.size, 1)));
  // Its reciprocal must be finite too.
  if (call.softcap > 0) options.softcap = std::max(static_cast<float>(call.softcap), FLT_MIN);
  options.dropout = check_dropout(call, problem.device);
  options.dropout.first_head = mask.first_head();
  if (call.spare_processors < 0) bad_value("spare_processors is ", call.spare_processors, "; it must not be negative");
  problem.spare_processors = call.spare_processors;
  if (call.threads < 0) bad_value("threads is ", call.threads, "; it must not be negative");
  problem.threads = clamp_to(call.threads, 0, INT32_MAX);
  problem.is_part = mask.is_part();
  if (call.precision == SPANATTN_8BIT && problem.is_backward)
    bad_value("precision is 8bit, which has no backward pass; use full precision where gradients are needed");

  if (is_given(call.bias)) options.addends[options.addend_count++] = {cell_tensor(call.bias)};
  const std::vector dense_masks = mask.dense_masks();
  for (const spanattn_tensor& dense : dense_masks) {
    if (dense.dtype != SPANATTN_BOOL && problem.geometry.is_exact)
      options.addends[options.addend_count++] = {.values = cell_tensor(dense), .is_mask = true};
  }
  options.alibi_slopes = head_table(call.alibi_slopes);
  options.sinks = head_table(call.sinks);
}

void check_option_gradients(const spanattn_call& call, const spanattn_gradients& gradients, const CheckedMask& mask,
                            Problem& problem) {
  const spanattn_extent extent = mask.extent();
  int addend = 0;
  const auto take = [&](Argument gradient, const spanattn_tensor& tensor) {
    if (is_given(gradient.tensor)) {
      const int64_t size = check_float32_gradient(gradient, tensor, problem.device);
      if (size / std::max<int64_t>(extent.heads, 1) < extent.batch * extent.queries * extent.keys)
        problem.sums_addend_gradient = true;
      if (addend < problem.options.addend_count) {
        problem.options.addends[addend].gradient = cell_tensor(gradient.tensor);
        problem.options.addends[addend].gradient_size = size;
      }
    }
    addend += is_given(tensor) && tensor.dtype != SPANATTN_BOOL ? 1 : 0;
  };
  take({"dbias", gradients.dbias}, call.bias);

  const std::vector dense_masks = mask.dense_masks();
  if (gradients.dmask_count != 0 && (gradients.dmask_count != std::ssize(dense_masks) || gradients.dmasks == nullptr)) {
    bad_value("dmasks has ", gradients.dmasks == nullptr ? 0 : gradients.dmask_count,
              " tensors; it must have one for each of the mask's ", dense_masks.size(), " dense terms");
  }
  for (int n = 0; n < gradients.dmask_count; ++n) take({"dmasks[]", gradients.dmasks[n]}, dense_masks[n]);

  if (is_given(gradients.dsinks)) {
    check_float32_gradient({"dsinks", gradients.dsinks}, call.sinks, problem.device);
    problem.dsinks = static_cast<float*>(gradients.dsinks.data);
  }
}

}  // namespace spanattn::api

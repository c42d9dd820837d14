#include "api/merge.hpp"

#include "api/devices.hpp"
#include "api/views.hpp"
#include "cpu/merge.hpp"
#include "cuda/support/merge.hpp"

namespace spanattn::api {
namespace {

void check_pair(Argument out, Argument lse, const spanattn_tensor& first) {
  const std::span shape = shape_of(first);
  out.need_shape(shape, "the shape of outs[0]");
  lse.need_shape(shape.first(shape.size() - 1), "that of outs[0] without its last size");
  lse.need_dtype({first.dtype == SPANATTN_FLOAT64 ? SPANATTN_FLOAT64 : SPANATTN_FLOAT32});
  for (const Argument& argument : {out, lse}) {
    argument.need_device(first.device);
    argument.need_data();
  }
}

void check_merging(const spanattn_merging& call) {
  if (call.count < 1) bad_value("there are ", call.count, " outs; merging needs at least one");
  if (call.outs == nullptr || call.lses == nullptr) bad_value("outs or lses is null");
  if (call.threads < 0) bad_value("threads is ", call.threads, "; it must not be negative");
  const Argument first{"outs[0]", call.outs[0]};
  first.need_tokens();
  for (int n = 0; n < call.count; ++n) {
    const std::string out = join("outs[", n, "]");
    const std::string lse = join("lses[", n, "]");
    Argument{out.c_str(), call.outs[n]}.need_dtype({first.tensor.dtype});
    check_pair({out.c_str(), call.outs[n]}, {lse.c_str(), call.lses[n]}, first.tensor);
  }
  const Argument out{"out", call.out};
  const Argument lse{"lse", call.lse};
  out.need_floating();
  check_pair(out, lse, first.tensor);
  out.need_own_elements();
  lse.need_own_elements();
  if (!is_given(call.out_residual)) return;
  const Argument residual{"out_residual", call.out_residual};
  Argument{"an out with out_residual", call.out}.need_dtype({SPANATTN_BFLOAT16, SPANATTN_FLOAT16});
  residual.need_dtype({SPANATTN_INT8});
  check_pair(residual, lse, first.tensor);
  residual.need_own_elements();
}

std::string why_unsupported(const spanattn_merging& call) {
  if (call.outs[0].dtype == SPANATTN_FLOAT64 || call.out.dtype == SPANATTN_FLOAT64) return "it has no float64";
  if (call.count > SPANATTN_MOST_MERGED) return join("it takes at most ", SPANATTN_MOST_MERGED, " results");
  return call.out.device.type == SPANATTN_HOST ? "" : why_unusable(SPANATTN_SM80, call.out.device);
}

}  // namespace

void merge(const spanattn_merging* call) {
  const spanattn_merging given = read_struct("merging", call);
  check_merging(given);
  if (const std::string why = why_unsupported(given); !why.empty()) {
    throw Failure(SPANATTN_UNSUPPORTED, "spanattn_merge cannot serve this call: " + why);
  }
  const bool has_batch = given.out.rank == 4;
  const auto rows_of = [&](const spanattn_tensor& tensor) {
    const TokenTensor rows = token_tensor(tensor, has_batch);
    return StridedRows{rows.data, rows.batch_stride, rows.token_stride, rows.head_stride, rows.element_stride};
  };
  Merging merging{.count = given.count,
                  .dtype = given.outs[0].dtype,
                  .out = token_tensor(given.out, has_batch),
                  .lse = token_tensor(given.lse, has_batch)};
  if (is_given(given.out_residual)) merging.out_residual = token_tensor(given.out_residual, has_batch);
  std::transform(given.outs, given.outs + given.count, merging.outs, rows_of);
  std::transform(given.lses, given.lses + given.count, merging.lses, rows_of);
  if (given.out.device.type == SPANATTN_HOST) cpu::merge_on_host(merging, clamp_to(given.threads, 0, INT32_MAX));
#ifdef SPANATTN_WITH_CUDA
  if (given.out.device.type == SPANATTN_CUDA) cuda::merge_on_device(merging, given.out.device.index, given.stream);
#endif
}

}  // namespace spanattn::api

#include "api/call.hpp"

#include <array>

#include "api/mask.hpp"
#include "api/options.hpp"
#include "api/pages.hpp"
#include "api/stored_keys.hpp"
#include "api/views.hpp"
#include "plan/arena.hpp"
#include "plan/plan.hpp"

namespace spanattn::api {
namespace {

// `dtype` is q's, or e4m3.
TokenTensor check_input(Argument input, const spanattn_tensor& q, int dtype, bool is_cache = false) {
  if (is_cache) need_pages(input);
  input.need_tokens(/*may_be_e4m3=*/&input.tensor != &q);
  if (input.tensor.dtype != dtype) {
    bad_type(input.name, " is ", dtype_name(input.tensor.dtype), " but ", dtype == q.dtype ? "q" : "k", " is ",
             dtype_name(dtype), "; q, k and v must have one dtype, unless k and v are both float8_e4m3fn");
  }
  if (!is_cache && (input.tensor.rank != q.rank || (q.rank == 4 && input.tensor.shape[0] != q.shape[0]))) {
    bad_value(input.name, " has shape ", input.shape(), " but q has ", shape_text(shape_of(q)),
              "; they must have the same batch, or neither have one");
  }
  input.need_device(q.device);
  input.need_data();
  return token_tensor(input.tensor, input.tensor.rank == 4);
}

void check_shapes(const Problem& problem) {
  const TokenTensor& q = problem.q;
  const TokenTensor& k = problem.k;
  const TokenTensor& v = problem.v;
  if (v.batch != k.batch) bad_value("v has ", v.batch, " pages but k has ", k.batch, "; they must be equal");
  if (v.tokens != k.tokens) bad_value("v has ", v.tokens, " tokens but k has ", k.tokens, "; they must be equal");
  if (v.heads != k.heads) bad_value("v has ", v.heads, " heads but k has ", k.heads, "; they must be equal");
  if (k.heads == 0 ? q.heads != 0 : q.heads % k.heads != 0) {
    bad_value("q has ", q.heads, " heads and k has ", k.heads, "; q's must be a multiple of k's");
  }
}

spanattn_extent check_cache(const spanattn_call& call, Problem& problem) {
  const CheckedPages pages = pages_of(call);
  pages.need_device(problem.device);
  problem.pages = pages.pages();
  if (!problem.pages) {  // back ends then see a plain call without keys
    problem.k.batch = problem.v.batch = problem.q.batch;
    problem.k.tokens = problem.v.tokens = 0;
  }
  return extent_of(call, problem.pages);
}

enum class Access : uint8_t { kRead, kWrite };

TokenTensor check_shaped(Argument argument, int dtype, std::span<const int64_t> shape, const char* layout,
                         const spanattn_tensor& q, Access access) {
  argument.need_shape(shape, layout);
  argument.need_dtype({dtype});
  argument.need_device(q.device);
  argument.need_data();
  if (access == Access::kWrite) argument.need_own_elements();
  return token_tensor(argument.tensor, q.rank == 4);
}

void check_results(const spanattn_call& call, Problem& problem) {
  const Access access = problem.is_backward ? Access::kRead : Access::kWrite;
  std::array<int64_t, 4> sizes = std::to_array(call.q.shape);
  const auto shape = std::span(sizes).first(call.q.rank);
  shape.back() = problem.v.size;
  const int out_dtype = problem.is_backward ? call.q.dtype : problem.out.dtype;
  problem.out = check_shaped({"out", call.out}, out_dtype, shape, "q's shape with v's head size", call.q, access);
  if (is_given(call.out_residual)) {
    if (out_dtype != SPANATTN_BFLOAT16 && out_dtype != SPANATTN_FLOAT16)
      bad_value("out_residual is given, but out is ", dtype_name(out_dtype), "; only a 16-bit out has one");
    problem.out_residual =
        check_shaped({"out_residual", call.out_residual}, SPANATTN_INT8, shape, "out's shape", call.q, access);
  }
  const bool needs_lse =
      problem.is_backward || is_given(call.lse_parts) || is_given(call.weight_excess) || is_given(call.lse_residual);
  if (!is_given(call.lse) && !needs_lse) return;
  const auto check_rows = [&](Argument argument) {
    return check_shaped(argument, call.q.dtype == SPANATTN_FLOAT64 ? SPANATTN_FLOAT64 : SPANATTN_FLOAT32,
                        shape.first(shape.size() - 1), "q's shape without its head size", call.q, access);
  };
  problem.lse = check_rows({"lse", call.lse});
  if (is_given(call.weight_excess)) problem.weight_excess = check_rows({"weight_excess", call.weight_excess});
  if (is_given(call.lse_residual)) problem.lse_residual = check_rows({"lse_residual", call.lse_residual});
  if (!is_given(call.lse_parts)) return;
  shape.back() = 2;
  problem.lse_parts = check_shaped({"lse_parts", call.lse_parts}, SPANATTN_FLOAT32, shape,
                                   "lse's shape and a last size of 2", call.q, access);
}

void check_merging(const spanattn_call& call, Problem& problem) {
  if (problem.is_backward) bad_value("merges is set in a call of the backward pass; that has gradients.accumulate");
  if (is_given(call.lse_parts)) bad_value("merges is set, and lse_parts is given; a merged lse has no parts");
  if (is_given(call.sinks)) bad_value("merges is set, and sinks are given; apply them once, to the merged result");
  if (call.out.rank > 0 && !is_given(call.lse)) bad_value("merges is set, but lse is absent; merging needs it");
  const int wide = call.q.dtype == SPANATTN_FLOAT64 ? SPANATTN_FLOAT64 : SPANATTN_FLOAT32;
  if (is_given(call.out)) Argument{"the out to merge into", call.out}.need_dtype({wide});
  problem.out.dtype = wide;
}

void check_gradients(const spanattn_call& call, const spanattn_gradients& gradients, Problem& problem) {
  problem.accumulates = gradients.accumulate != 0;
  const auto incoming = [&](const spanattn_tensor& tensor, Argument gradient) {
    return check_shaped(gradient, tensor.dtype, shape_of(tensor), "its tensor's shape", call.q, Access::kRead);
  };
  const auto outgoing = [&](const spanattn_tensor& tensor, Argument gradient) {
    const bool is_widened = problem.accumulates || gradient.tensor.dtype == SPANATTN_FLOAT32;
    const int dtype = is_widened && tensor.dtype != SPANATTN_FLOAT64 ? SPANATTN_FLOAT32 : tensor.dtype;
    return check_shaped(gradient, dtype, shape_of(tensor), "its tensor's shape", call.q, Access::kWrite);
  };
  problem.dout = incoming(call.out, {"dout", gradients.dout});
  if (is_given(gradients.dlse)) problem.dlse = incoming(call.lse, {"dlse", gradients.dlse});
  problem.dq = outgoing(call.q, {"dq", gradients.dq});
  problem.dk = outgoing(call.k, {"dk", gradients.dk});
  problem.dv = outgoing(call.v, {"dv", gradients.dv});
}

}  // namespace

Problem check_call(const spanattn_call* call) {
  Problem problem{.call = read_struct("call", call)};
  const spanattn_call& given = problem.call;
  problem.device = given.q.device;
  problem.stream = given.stream;
  problem.is_backward = given.gradients != nullptr;
  const int key_dtype = given.k.dtype == SPANATTN_FLOAT8_E4M3FN ? given.k.dtype : given.q.dtype;
  problem.q = check_input({"q", given.q}, given.q, given.q.dtype);
  problem.k = check_input({"k", given.k}, given.q, key_dtype, is_paged(given));
  problem.v = check_input({"v", given.v}, given.q, key_dtype, is_paged(given));
  check_shapes(problem);
  check_stored_keys(problem);
  problem.out = problem.q.contiguous(problem.v.size);
  problem.out.dtype = is_given(given.out) ? given.out.dtype : given.q.dtype;
  if (problem.out.dtype != given.q.dtype && problem.out.dtype != SPANATTN_FLOAT32) {
    bad_type("out_dtype is ", dtype_name(given.out.dtype), "; it must be q's, ", dtype_name(given.q.dtype),
             ", or float32");
  }

  const spanattn_extent extent =
      is_paged(given) ? check_cache(given, problem)
                      : spanattn_extent{problem.q.batch, problem.q.tokens, problem.k.tokens, problem.q.heads};
  const CheckedMask mask(given.mask, extent, given.part);
  mask.need_device(problem.device);
  problem.is_mask_validated = given.mask == nullptr || mask.is_validated();
  problem.listing = mask.listing();
  if (const int heads = problem.listing.heads; heads != 1 && heads != problem.k.heads)
    bad_value("indices has lists for ", heads, " heads; it must have 1, or one for each of k's ", problem.k.heads);
  problem.geometry = problem.is_backward && !problem.listing ? mask.geometry().transposed() : mask.geometry();

  check_options(given, mask, problem);
  if (is_given(given.max_scores)) problem.max_scores = token_tensor(given.max_scores, given.q.rank == 4);
  if (given.merges != 0) check_merging(given, problem);
  if (given.out.rank > 0 || problem.is_backward) check_results(given, problem);
  if (problem.is_backward) {
    const spanattn_gradients gradients = read_struct("gradients", given.gradients);
    check_gradients(given, gradients, problem);
    check_option_gradients(given, gradients, mask, problem);
  }
  return problem;
}

void check_buffer(const char* name, const void* memory, size_t bytes, size_t needed, spanattn_device device) {
  if (needed == 0) return;
  if (memory == nullptr || bytes < needed) {
    bad_value(name, " has ", memory == nullptr ? 0 : bytes, " bytes; this call needs ", needed);
  }
  const size_t alignment = device.type == SPANATTN_HOST ? alignof(plan::Span) : Arena::kAlignment;
  if (reinterpret_cast<uintptr_t>(memory) % alignment != 0) {
    bad_value(name, " is at ", memory, "; it must be aligned to ", alignment, " bytes");
  }
}

}  // namespace spanattn::api

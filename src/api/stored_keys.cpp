#include "api/stored_keys.hpp"

#include "api/views.hpp"

namespace spanattn::api {
namespace {

void check_split(const Problem& problem) {
  if (problem.k.dtype != problem.q.dtype) bad_type("k is float8_e4m3fn, which cache_layout split cannot hold");
  if (int64_t{problem.v.size} + problem.k.size != problem.q.size) {
    bad_value("v has head size ", problem.v.size, " and k ", problem.k.size,
              "; with cache_layout split they must add up to q's, ", problem.q.size);
  }
}

void check_flash_mla(const Problem& problem) {
  const spanattn_call& call = problem.call;
  const TokenTensor& k = problem.k;
  const Argument cache{"k", call.k};
  Argument{"q", call.q}.need_dtype({SPANATTN_BFLOAT16});
  cache.need_dtype({SPANATTN_FLOAT8_E4M3FN});
  const bool is_paged_inside = k.size == 584;
  if (k.heads != 1 || (k.size != 656 && !is_paged_inside) || problem.q.size != (is_paged_inside ? 512 : 576)) {
    bad_value("k has shape ", cache.shape(), " and q has head size ", problem.q.size,
              "; with cache_layout flash_mla, k must have one head of 656 bytes for 576, or of 584 for 512");
  }
  if (is_given(call.k_scale) || is_given(call.v_scale))
    bad_value("k_scale or v_scale is given, but cache_layout flash_mla holds its own scales");
  if (cache.is_empty()) return;
  const bool has_whole_tokens =
      k.tokens == 1 || (is_paged_inside ? k.token_stride == k.size : k.token_stride % 16 == 0);
  if (k.element_stride != 1 || !has_whole_tokens || reinterpret_cast<uintptr_t>(k.data) % 16 != 0 ||
      (k.batch > 1 && k.batch_stride % 16 != 0)) {
    bad_value("k has strides ", shape_text(std::span(call.k.strides).first(call.k.rank)),
              "; with cache_layout flash_mla, each page must be contiguous and start at a multiple of 16 bytes");
  }
  if (!problem.values_are_in_keys() || problem.v.size > 512)
    bad_value("with cache_layout flash_mla, v must be k[..., :n], for a result of n channels, up to 512");
}

}  // namespace

void check_stored_keys(const Problem& problem) {
  const int64_t layout = problem.call.cache_layout;
  if (problem.is_backward && (layout != SPANATTN_PLAIN || problem.k.dtype != problem.q.dtype))
    bad_value("k is float8_e4m3fn or has a cache_layout, and such calls have no backward pass");
  if (layout == SPANATTN_SPLIT) return check_split(problem);
  if (layout == SPANATTN_FLASH_MLA) return check_flash_mla(problem);
  if (problem.k.size != problem.q.size)
    bad_value("k has head size ", problem.k.size, " but q has ", problem.q.size, "; they must be equal");
}

}  // namespace spanattn::api

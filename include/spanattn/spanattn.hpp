// spanattn for C++20: the C ABI with exceptions, and with builders for its structs.
#pragma once

#include <spanattn/spanattn.h>

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <span>
#include <stdexcept>

namespace spanattn {

class Error : public std::runtime_error {
 public:
  Error(spanattn_status status, const char* message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] spanattn_status status() const { return status_; }

 private:
  spanattn_status status_;
};

inline void check(spanattn_status status) {
  if (status != SPANATTN_OK) throw Error(status, spanattn_last_error());
}

inline constexpr spanattn_device kHost{SPANATTN_HOST, 0};
constexpr spanattn_device cuda_device(int32_t index) { return {SPANATTN_CUDA, index}; }

// A view of contiguous memory; change its `strides` for any other.
inline spanattn_tensor tensor(void* data, spanattn_dtype dtype, std::initializer_list<int64_t> shape,
                              spanattn_device device = kHost) {
  spanattn_tensor view{data, dtype, static_cast<int32_t>(shape.size()), device, {}, {}};
  if (shape.size() > std::size(view.shape)) throw Error(SPANATTN_BAD_VALUE, "a tensor has at most four dimensions");
  int64_t stride = 1;
  for (int32_t axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = std::data(shape)[axis];
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

// The steps of a mask's postfix expression: {causal(), blocks(keep), both()} is causal & blocks.
namespace terms {

inline spanattn_term of_kind(spanattn_term_kind kind) {
  spanattn_term term{};
  term.size = sizeof(term);
  term.kind = kind;
  return term;
}

inline spanattn_term both() { return of_kind(SPANATTN_AND); }
inline spanattn_term either() { return of_kind(SPANATTN_OR); }

inline spanattn_term band(int64_t lower, int64_t upper, spanattn_align align = SPANATTN_BOTTOM_RIGHT) {
  spanattn_term term = of_kind(SPANATTN_BAND);
  term.lower = lower;
  term.upper = upper;
  term.align = align;
  return term;
}

inline spanattn_term causal(spanattn_align align = SPANATTN_BOTTOM_RIGHT) { return band(INT64_MIN, 0, align); }

inline spanattn_term spans(const spanattn_tensor& q_ranges, const spanattn_tensor& k_ranges,
                           const spanattn_tensor& kinds = {}) {
  spanattn_term term = of_kind(SPANATTN_SPANS);
  term.q_ranges = q_ranges;
  term.k_ranges = k_ranges;
  term.kinds = kinds;
  return term;
}

inline spanattn_term blocks(const spanattn_tensor& keep, int64_t block_queries = 128, int64_t block_keys = 128) {
  spanattn_term term = of_kind(SPANATTN_BLOCKS);
  term.map = keep;
  term.block_queries = block_queries;
  term.block_keys = block_keys;
  return term;
}

inline spanattn_term documents(const spanattn_tensor& ids) {
  spanattn_term term = of_kind(SPANATTN_DOCUMENTS);
  term.map = ids;
  return term;
}

}  // namespace terms

// Points into `expression`, which must outlive it. Set its cu_seqlens or lens for a packed or padded batch.
inline spanattn_mask mask(std::span<const spanattn_term> expression = {}) {
  spanattn_mask result{};
  result.size = sizeof(result);
  result.term_count = static_cast<int32_t>(expression.size());
  result.terms = expression.data();
  return result;
}

inline spanattn_call call(const spanattn_tensor& q, const spanattn_tensor& k, const spanattn_tensor& v,
                          const spanattn_mask* mask = nullptr) {
  spanattn_call result{};
  result.size = sizeof(result);
  result.q = q;
  result.k = k;
  result.v = v;
  result.mask = mask;
  return result;
}

// For accurate gradients of 16-bit inputs. The forward pass writes both tensors, and the backward pass reads them.
inline void keep_rounding(spanattn_call& call, const spanattn_tensor& out_residual,
                          const spanattn_tensor& weight_excess) {
  call.out_residual = out_residual;
  call.weight_excess = weight_excess;
}

inline spanattn_dispatch prepare(const spanattn_call& call) {
  spanattn_dispatch dispatch{};
  dispatch.size = sizeof(dispatch);
  check(spanattn_prepare(&call, &dispatch));
  return dispatch;
}

inline void make_plan(const spanattn_call& call) { check(spanattn_plan(&call)); }
inline void quantise(const spanattn_call& call) { check(spanattn_quantise(&call)); }
inline void forward(const spanattn_call& call) { check(spanattn_forward(&call)); }
inline void backward(const spanattn_call& call) { check(spanattn_backward(&call)); }
inline void check_pages(const spanattn_call& call) { check(spanattn_check_pages(&call)); }

// Throws the first bad value that a call on the device has met by now. Synchronize with its streams first.
inline void check_device(spanattn_device device) { check(spanattn_check_device(device)); }

inline void merge(std::span<const spanattn_tensor> outs, std::span<const spanattn_tensor> lses,
                  const spanattn_tensor& out, const spanattn_tensor& lse, void* stream = nullptr,
                  const spanattn_tensor& out_residual = {}) {
  if (outs.size() != lses.size()) throw Error(SPANATTN_BAD_VALUE, "outs and lses must be equally many");
  const spanattn_merging merging{
      sizeof(merging), static_cast<int32_t>(outs.size()), outs.data(), lses.data(), out, lse, stream, 0, out_residual};
  check(spanattn_merge(&merging));
}

// Set its page_table, cu_seqlens or rotary fields for more than a plain batch.
inline spanattn_appending appending(const spanattn_tensor& k_cache, const spanattn_tensor& v_cache,
                                    const spanattn_tensor& k, const spanattn_tensor& v,
                                    const spanattn_tensor& lengths) {
  spanattn_appending result{};
  result.size = sizeof(result);
  result.k_cache = k_cache;
  result.v_cache = v_cache;
  result.k = k;
  result.v = v;
  result.lengths = lengths;
  return result;
}

inline void append(const spanattn_appending& appending) { check(spanattn_append(&appending)); }
inline void check_append(const spanattn_appending& appending) { check(spanattn_check_append(&appending)); }

inline spanattn_tile_counts count_tiles(const spanattn_mask& mask, spanattn_extent extent, int32_t tile_queries = 128,
                                        int32_t tile_keys = 128) {
  spanattn_tile_counts counts{};
  check(spanattn_count_tiles(&mask, extent, tile_queries, tile_keys, &counts));
  return counts;
}

}  // namespace spanattn

// A call on the host, for both passes, with any dtype, layout and options.
#pragma once

#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "host_tensor.hpp"

namespace spanattn::testing {

// Plans, runs and returns the first status that is not SPANATTN_OK.
inline spanattn_status run(spanattn_call call) {
  spanattn_dispatch dispatch{.size = sizeof(dispatch)};
  if (const spanattn_status status = spanattn_prepare(&call, &dispatch); status != SPANATTN_OK) return status;
  std::vector<uint8_t> plan(dispatch.plan_bytes, 0xFF);
  std::vector<uint8_t> workspace(dispatch.workspace_bytes, 0xFF);
  call.plan = plan.data();
  call.plan_bytes = plan.size();
  call.workspace = workspace.data();
  call.workspace_bytes = workspace.size();
  if (const spanattn_status status = spanattn_plan(&call); status != SPANATTN_OK) return status;
  return call.gradients == nullptr ? spanattn_forward(&call) : spanattn_backward(&call);
}

class HostCall {
  // Declared first, since the tensors below are made with them.
  Pick pick_;
  std::minstd_rand numbers_{static_cast<unsigned>(pick_(1, 255))};
  std::deque<HostTensor> tensors_;

 public:
  HostCall(spanattn_extent extent, const spanattn_mask* mask, int max_head_size, Pick pick) : pick_(std::move(pick)) {
    const auto dtype = static_cast<int>(pick_(SPANATTN_BFLOAT16, SPANATTN_FLOAT32));
    const int64_t group = std::gcd(extent.heads, pick_(1, 4));
    const int64_t size = pick_(0, max_head_size);
    const int64_t value_size = sometimes() ? pick_(0, max_head_size) : size;
    const Shape q_shape{extent.batch, extent.queries, extent.heads, size};
    const Shape k_shape{extent.batch, extent.keys, extent.heads / group, size};
    const Shape v_shape{extent.batch, extent.keys, extent.heads / group, value_size};
    const Shape out_shape{extent.batch, extent.queries, extent.heads, value_size};
    const Shape lse_shape{extent.batch, extent.queries, extent.heads};
    q = input(dtype, q_shape);
    k = input(dtype, k_shape);
    v = input(dtype, v_shape);
    dout = input(dtype, out_shape);
    out = output(dtype, out_shape);
    lse = output(SPANATTN_FLOAT32, lse_shape);
    const int gradient_dtype = sometimes() ? SPANATTN_FLOAT32 : dtype;
    dq = output(gradient_dtype, q_shape);
    dk = output(gradient_dtype, k_shape);
    dv = output(gradient_dtype, v_shape);
    if (sometimes()) dlse = input(SPANATTN_FLOAT32, lse_shape);
    if (!sometimes()) lse_parts = output(SPANATTN_FLOAT32, {extent.batch, extent.queries, extent.heads, 2});
    pick_options(extent);

    call.size = sizeof(call);
    call.mask = mask;
    gradients.size = sizeof(gradients);
    const std::initializer_list<std::pair<spanattn_tensor*, const HostTensor*>> fields{{&call.q, q},
                                                                                       {&call.k, k},
                                                                                       {&call.v, v},
                                                                                       {&call.out, out},
                                                                                       {&call.lse, lse},
                                                                                       {&call.lse_parts, lse_parts},
                                                                                       {&call.bias, bias},
                                                                                       {&call.sinks, sinks},
                                                                                       {&call.alibi_slopes, slopes},
                                                                                       {&gradients.dq, dq},
                                                                                       {&gradients.dk, dk},
                                                                                       {&gradients.dv, dv},
                                                                                       {&gradients.dout, dout},
                                                                                       {&gradients.dlse, dlse},
                                                                                       {&gradients.dbias, dbias},
                                                                                       {&gradients.dsinks, dsinks}};
    for (const auto& [field, tensor] : fields) {
      if (tensor != nullptr) *field = tensor->view();
    }
  }

  [[nodiscard]] spanattn_status forward() const { return run(call); }
  [[nodiscard]] spanattn_status backward() const {
    spanattn_call with_gradients = call;
    with_gradients.gradients = &gradients;
    return run(with_gradients);
  }

  [[nodiscard]] std::vector<HostTensor*> forward_results() const { return present({out, lse, lse_parts}); }
  [[nodiscard]] std::vector<HostTensor*> backward_results() const { return present({dq, dk, dv, dbias, dsinks}); }

  // Both passes' results as bytes. It leaves NaN in their place.
  [[nodiscard]] std::vector<std::vector<uint8_t>> take_results() const {
    std::vector<std::vector<uint8_t>> results;
    for (HostTensor* tensor : present({out, lse, lse_parts, dq, dk, dv, dbias, dsinks})) {
      results.push_back(tensor->bytes());
      tensor->clear();
    }
    return results;
  }

  HostTensor* input(int dtype, const Shape& shape, int64_t largest = 64) {
    HostTensor& tensor = tensors_.emplace_back(dtype, shape, pick_, true);
    tensor.fill([&] { return static_cast<int64_t>(numbers_()) % (2 * largest + 1) - largest; });
    return &tensor;
  }

  spanattn_call call{};
  spanattn_gradients gradients{};
  int64_t dropout_seed = 0;
  // Null if the call lacks them.
  HostTensor *q{}, *k{}, *v{}, *bias{}, *slopes{}, *sinks{}, *dout{}, *dlse{};
  HostTensor *out{}, *lse{}, *lse_parts{}, *dq{}, *dk{}, *dv{}, *dbias{}, *dsinks{};

 private:
  static std::vector<HostTensor*> present(std::vector<HostTensor*> tensors) {
    std::erase(tensors, nullptr);
    return tensors;
  }

  bool sometimes() { return pick_(0, 2) == 2; }

  HostTensor* output(int dtype, const Shape& shape) { return &tensors_.emplace_back(dtype, shape, pick_, false); }

  void pick_options(spanattn_extent extent) {
    const auto any_float = [&] { return static_cast<int>(pick_(SPANATTN_BFLOAT16, SPANATTN_FLOAT64)); };
    const auto contiguous = [&](const Shape& shape) {
      return &tensors_.emplace_back(SPANATTN_FLOAT32, shape, [](int64_t lowest, int64_t) { return lowest; }, false);
    };
    if (sometimes()) {
      Shape shape{extent.batch, extent.heads, extent.queries, extent.keys};
      for (int64_t& size : shape) size = sometimes() ? 1 : size;
      bias = input(any_float(), shape);
      if (!sometimes()) dbias = contiguous(shape);
    }
    if (sometimes()) {
      const Shape shape{pick_(1, 3), extent.heads};
      sinks = input(any_float(), shape);
      dsinks = contiguous(shape);
    }
    if (sometimes()) slopes = input(any_float(), {extent.heads}, 1);
    if (sometimes()) call.softcap = static_cast<double>(pick_(1, 20));
    if (sometimes()) {
      call.dropout_p = static_cast<double>(pick_(1, 3)) / 4;
      dropout_seed = pick_(INT64_MIN, INT64_MAX);
      call.dropout_seed = tensor(&dropout_seed, SPANATTN_INT64, {1});
    }
  }
};

}  // namespace spanattn::testing

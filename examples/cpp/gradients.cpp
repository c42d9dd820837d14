// Both passes on the CPU, under a sliding window that also keeps the first keys in view. One gradient is then checked
// against a finite difference.
#include <spanattn/spanattn.hpp>

#include <array>
#include <cmath>
#include <cstddef>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int64_t kTokens = 1000;
constexpr int64_t kHeads = 2;
constexpr int64_t kHeadSize = 64;

struct Tensor {
  std::vector<float> values = std::vector<float>(kTokens * kHeads * kHeadSize);

  spanattn_tensor view() { return spanattn::tensor(values.data(), SPANATTN_FLOAT32, {kTokens, kHeads, kHeadSize}); }
};

// A program that repeats a call would keep its plan.
void run(spanattn_call call, void (*pass)(const spanattn_call&)) {
  const spanattn_dispatch dispatch = spanattn::prepare(call);
  std::vector<std::byte> plan(call.plan_bytes = dispatch.plan_bytes);
  std::vector<std::byte> workspace(call.workspace_bytes = dispatch.workspace_bytes);
  call.plan = plan.data();
  call.workspace = workspace.data();
  spanattn::make_plan(call);
  pass(call);
}

}  // namespace

int main() try {
  Tensor q, k, v, out, dout, dq, dk, dv;
  std::mt19937 random;
  std::normal_distribution<float> normal;
  for (Tensor* input : {&q, &k, &v, &dout}) {
    for (float& value : input->values) value = normal(random);
  }

  namespace terms = spanattn::terms;
  std::array<int64_t, 2> all_queries{0, kTokens};
  std::array<int64_t, 2> first_keys{0, 4};
  const auto range = [](auto& ends) { return spanattn::tensor(ends.data(), SPANATTN_INT64, {1, 2}); };
  const std::array expression{terms::band(-127, 0), terms::spans(range(all_queries), range(first_keys)),
                              terms::either(), terms::causal(), terms::both()};
  const spanattn_mask mask = spanattn::mask(expression);

  std::vector<float> lse(kTokens * kHeads);
  spanattn_call call = spanattn::call(q.view(), k.view(), v.view(), &mask);
  call.out = out.view();
  call.lse = spanattn::tensor(lse.data(), SPANATTN_FLOAT32, {kTokens, kHeads});
  run(call, spanattn::forward);

  const spanattn_gradients gradients{
      .size = sizeof(gradients), .dout = dout.view(), .dq = dq.view(), .dk = dk.view(), .dv = dv.view()};
  spanattn_call with_gradients = call;
  with_gradients.gradients = &gradients;
  run(with_gradients, spanattn::backward);

  const auto loss_at = [&](float first_of_k) {
    k.values[0] = first_of_k;
    run(call, spanattn::forward);
    return std::inner_product(out.values.begin(), out.values.end(), dout.values.begin(), 0.0);
  };
  const float first = k.values[0];
  const double difference = (loss_at(first + 0.05F) - loss_at(first - 0.05F)) / 0.1;
  std::cout << "dk[0] is " << dk.values[0] << "; the finite difference is " << difference << '\n';
  return std::abs(dk.values[0] - difference) < 1e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Attention and its gradients by their formulas, a query at a time, in double precision.
#pragma once

#include <map>
#include <span>

#include "core/dropout.hpp"
#include "host_call.hpp"
#include "random_mask.hpp"

namespace spanattn::testing {

class PlainAttention {
 public:
  PlainAttention(const HostCall& call, const RandomMask& mask) : call_(call), mask_(mask), extent_(mask.extent()) {
    for (const HostTensor* tensor : {call.q, call.k, call.v, call.dout}) {
      std::vector<double>& values = values_[tensor];
      tensor->for_each_index([&](const Index& index) { values.push_back(tensor->at(index)); });
    }
    for (int b = 0; b < extent_.batch; ++b) {
      for (int h = 0; h < extent_.heads; ++h) {
        for (int i = 0; i < extent_.queries; ++i) attend(b, h, i);
      }
    }
  }

  // What one of the call's results should hold, in the order of its indices. They start as zeros.
  std::vector<double>& values_of(const HostTensor* tensor) {
    const std::span shape(tensor->view().shape, tensor->view().rank);
    return values_.try_emplace(tensor, std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}))
        .first->second;
  }

 private:
  struct Sequence {
    int index = 0;
    int64_t q_begin = 0, q_end = 0, k_begin = 0, k_end = 0;
  };

  struct Cell {
    int key;
    double score, softcap_slope, dropout_factor;
  };

  // The elements from `index` to the end of the last axis. An index along an axis of size 1 is ignored.
  std::span<double> from(const HostTensor* tensor, const Index& index) {
    const spanattn_tensor& view = tensor->view();
    if (view.data == nullptr) return {};
    int64_t offset = 0;
    for (int axis = 0; axis < view.rank; ++axis) offset = offset * view.shape[axis] + index[axis] % view.shape[axis];
    return std::span(values_of(tensor)).subspan(offset, view.shape[view.rank - 1] - offset % view.shape[view.rank - 1]);
  }

  static double dot(std::span<double> a, std::span<double> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static void add(std::span<double> sum, double factor, std::span<double> values) {
    for (size_t n = 0; n < sum.size(); ++n) sum[n] += factor * values[n];
  }

  [[nodiscard]] Sequence sequence_of(int b, int i) const {
    const spanattn_mask& mask = *mask_.mask();
    const auto values = [](const spanattn_tensor& tensor) { return static_cast<const int64_t*>(tensor.data); };
    if (mask.q_lens.data != nullptr) return {b, 0, values(mask.q_lens)[b], 0, values(mask.k_lens)[b]};
    if (mask.cu_seqlens_q.data == nullptr) return {b, 0, extent_.queries, 0, extent_.keys};
    const int64_t* q = values(mask.cu_seqlens_q);
    const int64_t* k = values(mask.cu_seqlens_k);
    int s = 0;
    while (q[s + 1] <= i) ++s;
    return {s, q[s], q[s + 1], k[s], k[s + 1]};
  }

  [[nodiscard]] Cell cell_of(int b, int h, int i, int j, double scaled_product) const {
    const spanattn_call& call = call_.call;
    const Sequence sequence = sequence_of(b, i);
    Cell cell{j, scaled_product, 1, 1};
    if (call.softcap > 0) {
      cell.score = call.softcap * std::tanh(scaled_product / call.softcap);
      cell.softcap_slope = 1 - std::pow(cell.score / call.softcap, 2);
    }
    if (call_.bias != nullptr) cell.score += call_.bias->at({b, h, i, j});
    if (call_.slopes != nullptr) {
      cell.score -= call_.slopes->at({h}) * static_cast<double>(std::abs(i - sequence.q_end + sequence.k_end - j));
    }
    if (call.dropout_p > 0) {
      const auto query = static_cast<int>(i - sequence.q_begin);
      const auto key = static_cast<int>(j - sequence.k_begin);
      const DropoutDraw draw =
          DropoutDraw::of(call_.dropout_seed, sequence.index, h, query / 16, query % 8, key / 16, key % 8 / 2);
      const uint32_t bits = draw.words[2 * (key % 16 / 8) + query % 16 / 8] >> 16 * (key % 2) & 0xFFFF;
      cell.dropout_factor = bits < call.dropout_p * 65536 ? 0 : 1 / (1 - call.dropout_p);
    }
    return cell;
  }

  void attend(int b, int h, int i) {
    const int64_t key_head = h / (extent_.heads / call_.call.k.shape[2]);
    const auto of_query = [&](const HostTensor* tensor) { return from(tensor, {b, i, h, 0}); };
    const auto of_key = [&](const HostTensor* tensor, int j) { return from(tensor, {b, j, key_head, 0}); };
    const double scale = 1 / std::sqrt(std::max<int64_t>(call_.call.q.shape[3], 1));
    std::vector<Cell> cells;
    for (int j = 0; j < extent_.keys; ++j) {
      if (mask_.sees(b, h, i, j))
        cells.push_back(cell_of(b, h, i, j, scale * dot(of_query(call_.q), of_key(call_.k, j))));
    }
    of_query(call_.lse)[0] = -HUGE_VAL;
    if (cells.empty()) return;

    const int64_t sinks = call_.sinks == nullptr ? 0 : call_.call.sinks.shape[0];
    double total = 0;
    for (const Cell& cell : cells) total += std::exp(cell.score);
    for (int n = 0; n < sinks; ++n) total += std::exp(call_.sinks->at({n, h}));
    of_query(call_.lse)[0] = std::log(total);
    for (const Cell& cell : cells) {
      add(of_query(call_.out), std::exp(cell.score) / total * cell.dropout_factor, of_key(call_.v, cell.key));
    }

    const double delta =
        dot(of_query(call_.out), of_query(call_.dout)) - (call_.dlse == nullptr ? 0 : call_.dlse->at({b, i, h}));
    for (int n = 0; n < sinks; ++n) from(call_.dsinks, {n, h})[0] -= std::exp(call_.sinks->at({n, h})) / total * delta;
    for (const Cell& cell : cells) {
      const double weight = std::exp(cell.score) / total;
      const double dscore =
          weight * (cell.dropout_factor * dot(of_query(call_.dout), of_key(call_.v, cell.key)) - delta);
      add(of_key(call_.dv, cell.key), weight * cell.dropout_factor, of_query(call_.dout));
      add(of_key(call_.dk, cell.key), dscore * cell.softcap_slope * scale, of_query(call_.q));
      add(of_query(call_.dq), dscore * cell.softcap_slope * scale, of_key(call_.k, cell.key));
      if (call_.dbias != nullptr) from(call_.dbias, {b, h, i, cell.key})[0] += dscore;
    }
  }

  const HostCall& call_;
  const RandomMask& mask_;
  spanattn_extent extent_;
  std::map<const HostTensor*, std::vector<double>> values_;
};

}  // namespace spanattn::testing

// Random masks in the C ABI's form, with a cell-by-cell reading of them that shares nothing with the planner.
#pragma once

#include <spanattn/spanattn.hpp>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <deque>
#include <random>
#include <vector>

namespace spanattn::testing {

struct Recipe {
  enum class Layout : uint8_t { kUniform, kPacked, kPadded };

  int max_tokens = 300;
  int max_queries = INT32_MAX;
  int leaves = 1;
  int max_spans = 8;
  int dense_masks = 0;  // on top of the leaves
  bool only_spans = false;
  bool with_functions = false;  // bits, and documents: then the axes are equally long
  bool thin_maps = false;       // block maps and dense masks are shared over queries or keys, and blocks may be large
  bool with_garbage = false;    // values outside the tensors, as the device may hold
  Layout layout = Layout::kUniform;
};

class RandomMask {
 public:
  RandomMask(unsigned seed, Recipe recipe) : random_(seed), recipe_(recipe) {
    const bool is_packed = recipe.layout == Recipe::Layout::kPacked;
    extent_ = {is_packed ? 1 : pick(1, 2), pick(1, std::min(recipe.max_tokens, recipe.max_queries)),
               pick(1, recipe.max_tokens), pick(1, 2)};
    if (recipe.with_functions && pick(0, 2) > 0) extent_.keys = extent_.queries;
    if (is_packed) {
      const int64_t count = pick(1, 7);
      mask_.cu_seqlens_q = view(offsets(count, extent_.queries), {count});
      mask_.cu_seqlens_k = view(offsets(count, extent_.keys), {count});
    } else if (recipe.layout == Recipe::Layout::kPadded) {
      mask_.q_lens = view(positions(extent_.batch, extent_.queries), {extent_.batch});
      mask_.k_lens = view(positions(extent_.batch, extent_.keys), {extent_.batch});
    }
    for (int leaves = 0, operands = 0; leaves < recipe.leaves || operands > 1;) {
      const bool adds_leaf = leaves < recipe.leaves && (operands < 2 || pick(0, 1) == 0);
      terms_.push_back(adds_leaf ? random_leaf() : pick(0, 2) == 0 ? terms::both() : terms::either());
      leaves += adds_leaf ? 1 : 0;
      operands += adds_leaf ? 1 : -1;
    }
    for (int n = 0; n < recipe.dense_masks; ++n) {
      terms_.push_back(random_dense());
      if (terms_.size() > 1) terms_.push_back(terms::both());
    }
    mask_.terms = terms_.data();
    mask_.term_count = static_cast<int32_t>(terms_.size());
  }

  [[nodiscard]] const spanattn_mask* mask() const { return &mask_; }
  [[nodiscard]] spanattn_extent extent() const { return extent_; }

  [[nodiscard]] bool sees(int batch, int head, int64_t i, int64_t j) const {
    const auto [q_begin, q_end, k_begin, k_end] = sequence_of(batch, i);
    if (i < q_begin || i >= q_end || j < k_begin || j >= k_end) return false;
    uint64_t stack = 1;
    for (const spanattn_term& term : terms_) {
      bool keeps = false;
      if (term.kind == SPANATTN_AND || term.kind == SPANATTN_OR) {
        keeps = term.kind == SPANATTN_AND ? (stack & 3) == 3 : (stack & 3) != 0;
        stack >>= 2;
      } else if (term.kind == SPANATTN_BAND) {
        const int64_t offset =
            term.align == SPANATTN_TOP_LEFT ? (j - k_begin) - (i - q_begin) : (j - k_end) - (i - q_end);
        keeps = term.lower <= offset && offset <= term.upper;
      } else if (term.kind == SPANATTN_BLOCKS) {
        const int64_t* strides = term.map.strides;
        const int64_t plane = batch % term.map.shape[0] * strides[0] + head % term.map.shape[1] * strides[1];
        keeps = static_cast<const uint8_t*>(
                    term.map.data)[plane + i / term.block_queries * strides[2] + j / term.block_keys * strides[3]] != 0;
      } else if (term.kind == SPANATTN_DOCUMENTS) {
        const auto* ids = static_cast<const int64_t*>(term.map.data) + batch % term.map.shape[0] * extent_.keys;
        keeps = std::all_of(ids + std::min(i, j), ids + std::max(i, j) + 1, [&](int64_t id) { return id == ids[i]; });
      } else if (term.kind == SPANATTN_BITS) {
        keeps = in_bits(term, batch, head, i, j);
      } else if (term.kind == SPANATTN_DENSE) {
        const std::array<int64_t, 4> at{batch, head, i, j};
        int64_t offset = 0;
        for (int axis = 0; axis < 4; ++axis) offset += at[axis] % term.map.shape[axis] * term.map.strides[axis];
        keeps = term.map.dtype == SPANATTN_BOOL ? static_cast<const uint8_t*>(term.map.data)[offset] != 0
                                                : static_cast<const float*>(term.map.data)[offset] > -FLT_MAX;
      } else {
        keeps = in_spans(term, i, j);
      }
      stack = stack << 1 | (keeps ? 1 : 0);
    }
    return (stack & 1) != 0;
  }

  // Some of the queries, keys and heads. In `terms` the dense masks are cut to them.
  struct Part {
    spanattn_part place;
    spanattn_extent extent;
    std::vector<spanattn_term> terms;
  };
  Part random_part() {
    const std::array first{pick(0, extent_.heads - 1), pick(0, extent_.queries - 1), pick(0, extent_.keys - 1)};
    const std::array count{pick(1, extent_.heads - first[0]), pick(1, extent_.queries - first[1]),
                           pick(1, extent_.keys - first[2])};
    Part part{{sizeof(spanattn_part), first[1], first[2], first[0], extent_.queries, extent_.keys, extent_.heads},
              {extent_.batch, count[1], count[2], count[0]},
              terms_};
    for (spanattn_term& term : part.terms) {
      for (int axis = 1; axis < 4 && term.kind == SPANATTN_DENSE; ++axis) {
        if (term.map.shape[axis] == 1) continue;
        const int64_t bytes = term.map.dtype == SPANATTN_BOOL ? 1 : sizeof(float);
        term.map.data = static_cast<char*>(term.map.data) + first[axis - 1] * term.map.strides[axis] * bytes;
        term.map.shape[axis] = count[axis - 1];
      }
    }
    return part;
  }

 private:
  using Values = std::vector<int64_t>;

  int64_t pick(int64_t lowest, int64_t highest) { return std::uniform_int_distribution(lowest, highest)(random_); }

  static int64_t at(const spanattn_tensor& tensor, int64_t index, int64_t limit) {
    return std::clamp<int64_t>(static_cast<const int64_t*>(tensor.data)[index], 0, limit);
  }

  Values& positions(int64_t count, int64_t limit) {
    Values& values = integers_.emplace_back(count);
    for (int64_t& value : values) {
      value = pick(0, 3) == 0 ? pick(0, limit) / 16 * 16 : pick(0, limit);
      if (recipe_.with_garbage && pick(0, 4) == 0)
        value = pick(0, 1) == 0 ? pick(-limit, 2 * limit) : pick(INT64_MIN, INT64_MAX);
    }
    return values;
  }

  Values& offsets(int64_t count, int64_t limit) {
    Values& values = positions(count, limit);
    if (!recipe_.with_garbage) std::ranges::sort(values);
    return values;
  }

  Values& ranges(int64_t count, int64_t limit) {
    Values& values = positions(2 * count, limit);
    for (int64_t n = 0; n < count && !recipe_.with_garbage; ++n) {
      std::sort(&values[2 * n], &values[2 * n] + 2);
      if (count > 16) values[2 * n + 1] = std::min(values[2 * n + 1], values[2 * n] + pick(0, limit / 2));
    }
    return values;
  }

  static spanattn_tensor view(Values& values, std::initializer_list<int64_t> shape) {
    return tensor(values.data(), SPANATTN_INT64, shape);
  }

  spanattn_term random_documents() {
    const int64_t rows = pick(0, 1) == 0 ? 1 : extent_.batch;
    const int64_t length = pick(1, extent_.keys);
    Values& ids = integers_.emplace_back(rows * extent_.keys);
    for (size_t n = 1; n < ids.size(); ++n) ids[n] = pick(0, length) == 0 ? 1 - ids[n - 1] : ids[n - 1];
    return terms::documents(view(ids, {rows, extent_.keys}));
  }

  // The first records are squares, and the others regions. Some entries lie past them all.
  spanattn_term random_bits() {
    constexpr int64_t kSquares = 3;
    constexpr int64_t kRecords = 6;
    const auto entry = [&](int64_t first, int64_t last) {
      return static_cast<int32_t>(pick(0, 1) == 0 ? pick(first, last) : std::array{-1, -1, -2, 99}[pick(0, 3)]);
    };
    std::vector<int32_t>& records = words_.emplace_back(kRecords * 1024);
    for (int64_t cell = 0; cell < kSquares << 14; ++cell) {
      const int64_t i = cell >> 7 & 127;
      const int64_t j = cell & 127;
      const auto bit = static_cast<uint32_t>(pick(0, 1));
      records[(cell >> 14) * 1024 + j / 32 * 128 + i] |= static_cast<int32_t>(bit << j % 32);
      records[(cell >> 14) * 1024 + 512 + i / 32 * 128 + j] |= static_cast<int32_t>(bit << i % 32);
    }
    std::generate(records.begin() + kSquares * 1024, records.end(), [&] { return entry(0, kSquares - 1); });
    const std::array shape{pick(0, 1) == 0 ? 1 : extent_.batch, pick(0, 1) == 0 ? 1 : extent_.heads,
                           (extent_.queries + 4095) / 4096, (extent_.keys + 4095) / 4096};
    std::vector<int32_t>& regions = words_.emplace_back(shape[0] * shape[1] * shape[2] * shape[3]);
    for (int32_t& region : regions) region = pick(0, 1) == 0 ? kSquares : entry(kSquares, kRecords - 1);
    spanattn_term term = terms::of_kind(SPANATTN_BITS);
    term.map = tensor(regions.data(), SPANATTN_INT32, {shape[0], shape[1], shape[2], shape[3]});
    term.records = tensor(records.data(), SPANATTN_INT32, {kRecords, 1024});
    return term;
  }

  static bool in_bits(const spanattn_term& term, int batch, int head, int64_t i, int64_t j) {
    const int64_t* strides = term.map.strides;
    const int64_t plane = batch % term.map.shape[0] * strides[0] + head % term.map.shape[1] * strides[1];
    const auto* records = static_cast<const int32_t*>(term.records.data);
    const auto is_record = [&](int64_t entry) { return 0 <= entry && entry < term.records.shape[0]; };
    int64_t entry = static_cast<const int32_t*>(term.map.data)[plane + i / 4096 * strides[2] + j / 4096];
    if (is_record(entry)) entry = records[entry * 1024 + i % 4096 / 128 * 32 + j % 4096 / 128];
    return is_record(entry) ? (records[entry * 1024 + j % 128 / 32 * 128 + i % 128] >> j % 32 & 1) != 0 : entry == -1;
  }

  spanattn_term random_leaf() {
    if (recipe_.with_functions && pick(0, 3) > 0)
      return extent_.queries == extent_.keys && pick(0, 1) == 0 ? random_documents() : random_bits();
    const int64_t kind = recipe_.only_spans ? 0 : pick(0, 2);
    if (kind == 0) {
      const int64_t count = pick(0, recipe_.max_spans);
      return terms::spans(view(ranges(count, extent_.queries), {count, 2}),
                          view(ranges(count, extent_.keys), {count, 2}), view(kinds(count), {count}));
    }
    if (kind == 1) {
      const int64_t reach = recipe_.max_tokens / 2;
      return terms::band(pick(0, 2) == 0 ? INT64_MIN : pick(-reach, reach / 4),
                         pick(0, 2) == 0 ? INT64_MAX : pick(-reach / 4, reach),
                         pick(0, 1) == 0 ? SPANATTN_TOP_LEFT : SPANATTN_BOTTOM_RIGHT);
    }
    constexpr std::array kBlockSizes{1, 7, 16, 32, 64, 128};
    const int64_t queries = kBlockSizes[pick(0, 5)];
    const int64_t keys = kBlockSizes[pick(0, 5)] * (recipe_.thin_maps ? pick(1, 8) : 1);
    const std::array shape{pick(0, 1) == 0 ? 1 : extent_.batch, pick(0, 1) == 0 ? 1 : extent_.heads,
                           (extent_.queries + queries - 1) / queries, (extent_.keys + keys - 1) / keys};
    std::vector<uint8_t>& keep = maps_.emplace_back(shape[0] * shape[1] * shape[2] * shape[3]);
    for (uint8_t& block : keep) block = static_cast<uint8_t>(pick(0, 1));
    spanattn_tensor map = tensor(keep.data(), SPANATTN_BOOL, {shape[0], shape[1], shape[2], shape[3]});
    if (recipe_.thin_maps) map.strides[pick(0, 3) == 0 ? 3 : 2] = 0;
    return terms::blocks(map, queries, keys);
  }

  // Patches that are hidden, open or speckled, with any axes shared, and either of the last two the inner one.
  spanattn_term random_dense() {
    const auto or_one = [&](int64_t size) { return pick(0, 3) == 0 ? 1 : size; };
    int64_t queries = or_one(extent_.queries);
    const int64_t keys = or_one(extent_.keys);
    if (recipe_.thin_maps && keys > 1) queries = 1;
    spanattn_term term = terms::of_kind(SPANATTN_DENSE);
    term.map = tensor(nullptr, SPANATTN_BOOL, {or_one(extent_.batch), or_one(extent_.heads), queries, keys});
    if (pick(0, 1) == 0) std::ranges::copy(std::array<int64_t, 2>{1, queries}, term.map.strides + 2);

    std::vector<uint8_t>& shown = maps_.emplace_back(term.map.shape[0] * term.map.strides[0]);
    const int64_t side = pick(20, 150);
    for (int64_t n = 0; n < std::ssize(shown); ++n) {
      const int64_t patch =
          n / (queries * keys) + n / term.map.strides[2] % queries / side + n / term.map.strides[3] % keys / side;
      shown[n] = static_cast<uint8_t>(patch % 3 == 2 ? pick(0, 1) : patch % 3);
    }
    term.map.data = shown.data();
    if (pick(0, 1) == 0) return term;
    std::vector<float>& values = addends_.emplace_back();
    for (const uint8_t cell : shown) values.push_back(cell != 0 ? 0 : pick(0, 1) == 0 ? -FLT_MAX : -INFINITY);
    term.map.data = values.data();
    term.map.dtype = SPANATTN_FLOAT32;
    return term;
  }

  Values& kinds(int64_t count) {
    Values& values = integers_.emplace_back(count);
    for (int64_t& value : values) value = recipe_.with_garbage ? pick(-9, 9) : pick(0, 1) * pick(0, 3);
    return values;
  }

  [[nodiscard]] std::array<int64_t, 4> sequence_of(int batch, int64_t i) const {
    if (recipe_.layout == Recipe::Layout::kUniform) return {0, extent_.queries, 0, extent_.keys};
    if (recipe_.layout == Recipe::Layout::kPadded) {
      return {0, at(mask_.q_lens, batch, extent_.queries), 0, at(mask_.k_lens, batch, extent_.keys)};
    }
    int64_t q_begin = at(mask_.cu_seqlens_q, 0, extent_.queries);
    int64_t k_begin = at(mask_.cu_seqlens_k, 0, extent_.keys);
    for (int64_t s = 1; s < mask_.cu_seqlens_q.shape[0]; ++s) {
      const int64_t q_end = std::max(q_begin, at(mask_.cu_seqlens_q, s, extent_.queries));
      const int64_t k_end = std::max(k_begin, at(mask_.cu_seqlens_k, s, extent_.keys));
      if (i < q_end) return {q_begin, q_end, k_begin, k_end};
      q_begin = q_end;
      k_begin = k_end;
    }
    return {};
  }

  [[nodiscard]] bool in_spans(const spanattn_term& term, int64_t i, int64_t j) const {
    for (int64_t n = 0; n < term.q_ranges.shape[0]; ++n) {
      const int64_t q_begin = at(term.q_ranges, 2 * n, extent_.queries);
      const int64_t q_end = at(term.q_ranges, 2 * n + 1, extent_.queries);
      if (i < q_begin || i >= q_end) continue;
      const int64_t k_begin = at(term.k_ranges, 2 * n, extent_.keys);
      const int64_t k_end = at(term.k_ranges, 2 * n + 1, extent_.keys);
      const int64_t kind = static_cast<const int64_t*>(term.kinds.data)[n];
      if (k_begin <= j && j < k_end && ((kind & 1) == 0 || j - k_end <= i - q_end) &&
          ((kind & 2) == 0 || j - k_begin >= i - q_begin)) {
        return true;
      }
    }
    return false;
  }

  std::mt19937_64 random_;
  Recipe recipe_;
  spanattn_extent extent_{};
  spanattn_mask mask_{.size = sizeof(spanattn_mask)};
  std::vector<spanattn_term> terms_;
  std::deque<Values> integers_;
  std::deque<std::vector<int32_t>> words_;
  std::deque<std::vector<uint8_t>> maps_;
  std::deque<std::vector<float>> addends_;
};

}  // namespace spanattn::testing

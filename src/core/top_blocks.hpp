// Choosing the key blocks whose mean scores highest with each query block's mean. The host and a GPU's threads run the
// same functions.
#pragma once

#include <cstddef>

#include "core/dtypes.hpp"
#include "core/problem.hpp"
#include "core/residuals.hpp"

namespace spanattn {

// q or k, and the means of its blocks of tokens.
struct Pooled {
  // Rows of means are padded to a multiple of this, which is how many query blocks are scored together.
  static constexpr int kGroup = 8;

  TokenTensor tensor;
  int block = 1;
  float* means = nullptr;  // [batch, heads, size, pitch]: neighbouring threads score neighbouring blocks

  [[nodiscard]] SPANATTN_HD int blocks() const { return ceil_div(tensor.tokens, block); }
  [[nodiscard]] SPANATTN_HD int groups() const { return ceil_div(blocks(), kGroup); }
  [[nodiscard]] SPANATTN_HD int64_t pitch() const { return int64_t{groups()} * kGroup; }
  [[nodiscard]] SPANATTN_HD int64_t pieces() const { return int64_t{tensor.batch} * tensor.heads * pitch(); }
  [[nodiscard]] SPANATTN_HD float* means_of(int batch, int head) const {
    return means + (int64_t{batch} * tensor.heads + head) * tensor.size * pitch();
  }
};

// One block of one head. Heads come first, so that neighbouring pieces read neighbouring memory.
template <class Value>
struct PooledPiece {
  SPANATTN_HD PooledPiece(const Pooled& pooled, int64_t piece) {
    const TokenTensor& tensor = pooled.tensor;
    const auto head = static_cast<int>(piece % tensor.heads);
    const int64_t block = piece / tensor.heads % pooled.pitch();
    const auto batch = static_cast<int>(piece / tensor.heads / pooled.pitch());
    const int first = clamp_to(block * pooled.block, 0, tensor.tokens);
    tokens = lesser(pooled.block, tensor.tokens - first);
    values = static_cast<const Value*>(tensor.data) + (tokens > 0 ? tensor.offset(batch, first, head) : 0);
    means = pooled.means_of(batch, head) + block;
  }

  const Value* values;
  float* means;  // a pitch apart
  int tokens;    // 0 in the padding
};

struct BlockChoice {
  Pooled q, k;
  int kept = 0;                // key blocks for each query block
  int workers = 0;             // each takes one group of query blocks at a time
  uint32_t* scores = nullptr;  // [workers, Pooled::kGroup, key blocks], as `ordered` gives them
  uint8_t* keep = nullptr;     // [batch, heads, query blocks, key blocks]

  [[nodiscard]] SPANATTN_HD int64_t groups() const { return q.pieces() / Pooled::kGroup; }
};

// Rises with the score. NaN is the highest, so that it reaches the result as it would in dense attention.
SPANATTN_HD uint32_t ordered(float score) {
  constexpr uint32_t kSign = 1U << 31;
  constexpr uint32_t kInfinity = 0x7F800000;
  const uint32_t bits = bits_of(score);
  const uint32_t magnitude = bits & ~kSign;
  if (magnitude > kInfinity) return ~0U;
  return bits == magnitude ? kSign + magnitude : kSign - magnitude;
}

// Pooled::kGroup query blocks of one head.
class ScoredGroup {
 public:
  SPANATTN_HD ScoredGroup(const BlockChoice& choice, int64_t group, int worker)
      : choice_(choice),
        flat_head_(group / choice.q.groups()),
        first_row_(static_cast<int>(group % choice.q.groups()) * Pooled::kGroup),
        columns_(choice.k.blocks()),
        scores_(choice.scores + int64_t{worker} * Pooled::kGroup * columns_) {}

  [[nodiscard]] SPANATTN_HD int rows() const { return lesser(+Pooled::kGroup, choice_.q.blocks() - first_row_); }
  [[nodiscard]] SPANATTN_HD int columns() const { return columns_; }

  SPANATTN_HD void score(int column) const {
    struct alignas(16) Means {
      float of[Pooled::kGroup];
    };
    const Pooled& q = choice_.q;
    const Pooled& k = choice_.k;
    const auto batch = static_cast<int>(flat_head_ / q.tensor.heads);
    const auto head = static_cast<int>(flat_head_ % q.tensor.heads);
    const auto* queries = reinterpret_cast<const Means*>(q.means_of(batch, head) + first_row_);
    const float* keys = k.means_of(batch, head / (q.tensor.heads / k.tensor.heads)) + column;
    const int64_t query_step = q.groups();
    const int64_t key_step = k.pitch();
    float sums[Pooled::kGroup] = {};
    const auto add = [&](float key) {
      const Means means = *queries;
      queries += query_step;
      for (int row = 0; row < Pooled::kGroup; ++row) sums[row] += means.of[row] * key;
    };
    int left = q.tensor.size;
    for (; left >= kInFlight; left -= kInFlight) {
      float loaded[kInFlight];
      SPANATTN_UNROLL
      for (int n = 0; n < kInFlight; ++n, keys += key_step) loaded[n] = *keys;
      SPANATTN_UNROLL
      for (const float key : loaded) add(key);
    }
    for (int n = 0; n < left; ++n) add(keys[n * key_step]);
    for (int row = 0; row < Pooled::kGroup; ++row) scores_[int64_t{row} * columns_ + column] = ordered(sums[row]);
  }

  // Finds the lowest kept score bit by bit. Among equal scores the earlier blocks win.
  template <class Team>
  SPANATTN_HD void select(int row, Team& team) const {
    const uint32_t* scores = scores_ + int64_t{row} * columns_;
    const auto score_at = [&](int64_t first) {
      return first + team.member() < columns_ ? scores[first + team.member()] : 0;
    };
    uint32_t held[kHeld];
    SPANATTN_UNROLL
    for (int n = 0; n < kHeld; ++n) held[n] = score_at(n * team.size());
    uint32_t lowest = 0;
    int above = 0;  // the scores that are known to be higher than the lowest kept one
    for (uint32_t bit = 1U << 31; bit != 0 && above < choice_.kept; bit >>= 1) {
      const auto count_at_least = [&](uint32_t score) { return count_bits(team.ballot(score >= (lowest | bit))); };
      int count = 0;
      SPANATTN_UNROLL
      for (const uint32_t score : held) count += count_at_least(score);
      for (int64_t first = kHeld * team.size(); first < columns_; first += team.size())
        count += count_at_least(score_at(first));
      if (count > choice_.kept) {
        lowest |= bit;
      } else {
        above = count;
        if (above == choice_.kept) lowest |= bit - 1;
      }
    }
    uint8_t* keep = choice_.keep + (flat_head_ * choice_.q.blocks() + first_row_ + row) * columns_;
    int room = choice_.kept - above;
    for (int64_t first = 0; first < columns_; first += team.size()) {
      const int64_t column = first + team.member();
      const bool is_tied = column < columns_ && scores[column] == lowest;
      const uint32_t ties = team.ballot(is_tied);
      const bool has_room = count_bits(ties & low_bits(team.member())) < room;
      if (column < columns_) keep[column] = scores[column] > lowest || (is_tied && has_room) ? 1 : 0;
      room -= count_bits(ties);
    }
  }

 private:
  static constexpr int kInFlight = 16;  // loads of a key block's means, which come from the L2 cache
  static constexpr int kHeld = 8;       // scores in a thread's registers

  const BlockChoice& choice_;
  int64_t flat_head_;
  int first_row_;
  int columns_;
  uint32_t* scores_;
};

// Calls `visit` with a value of the dtype.
template <class Visit>
void with_pooled_type(int dtype, const Visit& visit) {
  if (dtype == SPANATTN_BFLOAT16) return visit(Bfloat16{});
  if (dtype == SPANATTN_FLOAT16) return visit(Float16{});
  if (dtype == SPANATTN_FLOAT32) return visit(float{});
  refuse_dtype(dtype);
}

}  // namespace spanattn

#include "cpu/top_blocks.hpp"

#include <vector>

#include "cpu/threads.hpp"

namespace spanattn::cpu {
namespace {

template <class Value>
void pool_pieces(const Pooled& pooled, Tickets& tickets) {
  const TokenTensor& tensor = pooled.tensor;
  std::vector<float> sums;
  while (const std::optional ticket = tickets.take()) {
    const PooledPiece<Value> piece(pooled, static_cast<int64_t>(*ticket));
    sums.assign(tensor.size, 0);
    for (int token = 0; token < piece.tokens; ++token) {
      const Value* values = piece.values + token * tensor.token_stride;
      for (int e = 0; e < tensor.size; ++e) sums[e] += static_cast<float>(values[e * tensor.element_stride]);
    }
    const auto count = static_cast<float>(greater(piece.tokens, 1));
    for (int e = 0; e < tensor.size; ++e) piece.means[e * pooled.pitch()] = sums[e] / count;
  }
}

void choose_as_worker(const BlockChoice& choice, int worker) {
  SoloTeam team;
  for (int64_t index = worker; index < choice.groups(); index += choice.workers) {
    const ScoredGroup group(choice, index, worker);
    for (int column = 0; column < group.columns(); ++column) group.score(column);
    for (int row = 0; row < group.rows(); ++row) group.select(row, team);
  }
}

}  // namespace

void choose_blocks_on_host(const BlockChoice& choice, int threads) {
  for (const Pooled& pooled : {choice.q, choice.k}) {
    with_pooled_type(pooled.tensor.dtype, [&]<class Value>(Value) {
      share_jobs({.threads = threads}, pooled.pieces(), [&](Tickets& tickets) { pool_pieces<Value>(pooled, tickets); });
    });
  }
  share_jobs({.threads = threads}, choice.workers, [&](Tickets& tickets) {
    while (const std::optional worker = tickets.take()) choose_as_worker(choice, static_cast<int>(*worker));
  });
}

}  // namespace spanattn::cpu

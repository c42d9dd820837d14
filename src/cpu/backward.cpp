// The backward pass: each query's statistics, the jobs of backward_jobs.hpp, and then the rounding of dq.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "cpu/backward_jobs.hpp"
#include "cpu/levels.hpp"
#include "cpu/listed.hpp"
#include "cpu/passes.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"
#include "plan/arena.hpp"

namespace spanattn::cpu {
namespace {

using plan::Interval;

constexpr int kWidestVector = 16;

QuerySums lay_out(const Problem& problem, Arena& arena) {
  const int pitch = ceil_div(problem.q.size, kWidestVector) * kWidestVector;
  return {arena.take<QueryStatistics>(problem.q.vectors()), arena.take<float>(problem.q.vectors() * pitch), pitch};
}

// One thread's state. All its memory is taken before any ticket: a job that failed half-way would leave others waiting.
class Worker {
 public:
  Worker(const Problem& problem, const plan::Plan& plan, const QuerySums& sums)
      : problem_(problem),
        plan_(plan),
        sums_(sums),
        kernel_(current_level().kernels_for(problem.q.dtype).new_backward(problem, sums)),
        reader_(problem, plan) {}

  // Queries are visited from the last, so that under a band each row of keys is ahead of the next from its start.
  void run(BackwardJob& job) {
    const plan::Sequence& sequence = job.segment->sequence;
    const int group = problem_.q.heads / problem_.k.heads;
    job.addends.wait_for_all_steps();
    kernel_->begin(
        {sequence, sequence.queries.slice(job.row * kTileRows, kTileRows), {job.key_head, job.key_head + 1}});
    for (int head = job.key_head * group; head < (job.key_head + 1) * group; ++head) {
      const plan::WorkItem item = item_at(problem_, plan_, *job.segment, job.row, head);
      reader_.start(item, item.tiles, TileReader::Order::kFalling);
      job.owns_queries ? visit_own_queries(sequence, head) : visit_in_turn(job.dq, sequence.batch, head);
    }
    job.dq.finish();
    job.addends.finish();
    kernel_->finish();
  }

 private:
  void visit_in_turn(Turn& turn, int batch, int head) {
    while (const std::optional tile = reader_.next()) {
      const int64_t step = int64_t{head} * plan::kMaxTokens + (plan::kMaxTokens - tile->columns.begin);
      turn.skip_to(step);
      kernel_->differentiate(*tile, head);
      turn.wait_for(step);
      kernel_->add_to_dq(sums_.dq_of(problem_, batch, head, tile->columns.begin));
    }
  }

  // Also those that the mask hides, whose dq must still be written.
  void visit_own_queries(const plan::Sequence& sequence, int head) {
    const plan::KeyTiles tiles{sequence.keys, kTileColumns};
    std::optional tile = reader_.next();
    for (int n = tiles.count() - 1; n >= 0; --n) {
      const Interval queries = tiles.keys_of(n);
      kernel_->begin_queries(sequence.batch, head, queries, own_dq_.data());
      if (tile && tile->columns.begin == queries.begin) {
        kernel_->differentiate(*tile, head);
        kernel_->add_to_dq(own_dq_.data());
        tile = reader_.next();
      }
      kernel_->finish_queries(sequence.batch, head, queries, own_dq_.data());
    }
  }

  const Problem& problem_;
  const plan::Plan& plan_;
  const QuerySums& sums_;
  std::unique_ptr<BackwardKernel> kernel_;
  TileReader reader_;
  alignas(sizeof(float) * kWidestVector) std::array<float, size_t{kTileColumns} * kMaxHeadSize> own_dq_;
};

void run_jobs(const Problem& problem, const plan::Plan& plan, const QuerySums& sums, std::span<BackwardJob> jobs) {
  // A job that others wait for must not itself wait in a run.
  const std::vector runs = list_runs(problem, jobs, [&](const BackwardJob& job) {
    const plan::Sequence& sequence = job.segment->sequence;
    const int64_t group = problem.q.heads / problem.k.heads;
    return job.owns_queries ? sequence.queries.size() + group * sequence.keys.size() : kRunTokens + 1;
  });
  share_jobs(problem, runs.size(), [&](Tickets& tickets) {
    const auto worker = std::make_unique<Worker>(problem, plan, sums);
    while (const std::optional ticket = tickets.take()) {
      for (BackwardJob& job : runs[*ticket]) worker->run(job);
    }
  });
}

// A sink is a key whose value is zero.
void differentiate_sinks(const Problem& problem, const QueryStatistics* statistics) {
  const TokenTensor& q = problem.q;
  const HeadTable& sinks = problem.options.sinks;
  share_jobs(problem, size_t{1} * sinks.rows * q.heads, [&](Tickets& tickets) {
    while (const std::optional index = tickets.take()) {
      const auto head = static_cast<int>(*index % q.heads);
      const float sink = sinks.at(static_cast<int>(*index / q.heads), head);
      double sum = problem.accumulates ? problem.dsinks[*index] : 0;
      for (int64_t batch = 0; batch < q.batch; ++batch) {
        for (const QueryStatistics& query : std::span(statistics + (batch * q.heads + head) * q.tokens, q.tokens)) {
          sum -= query.delta * std::exp2((double{sink} - query.peak) * std::numbers::log2e - query.log2_total);
        }
      }
      problem.dsinks[*index] = static_cast<float>(sum);
    }
  });
}

}  // namespace

size_t backward_workspace_bytes(const Problem& problem) {
  Arena arena(nullptr);
  lay_out(problem, arena);
  return arena.used();
}

void backward(const Problem& problem, const plan::Plan& plan, void* workspace) {
  const Kernels& kernels = current_level().kernels_for(problem.q.dtype);
  Arena arena(workspace);
  const QuerySums sums = lay_out(problem, arena);

  const std::vector segments = problem.listing ? std::vector<plan::Segment>() : segments_of(plan);
  std::vector jobs = list_backward_jobs(problem, segments);
  const std::vector unowned = list_unowned(problem, jobs);
  const auto for_unowned_queries = [&](auto step) {
    const size_t heads = problem.q.heads;
    share_jobs(problem, heads * unowned.size(), [&](Tickets& tickets) {
      const std::unique_ptr<BackwardKernel> kernel(kernels.new_backward(problem, sums));
      while (const std::optional index = tickets.take()) {
        const auto [batch, tokens] = unowned[*index / heads];
        const auto head = static_cast<int>(*index % heads);
        std::invoke(step, kernel, batch, head, tokens, sums.dq_of(problem, batch, head, tokens.begin));
      }
    });
  };

  for_unowned_queries(&BackwardKernel::begin_queries);
  for (const Addend& addend : addends_of(problem)) {
    if (!problem.accumulates) std::fill_n(static_cast<float*>(addend.gradient.data), addend.gradient_size, 0.0F);
  }
  problem.listing ? listed_gradients(problem, sums) : run_jobs(problem, plan, sums, jobs);
  for_unowned_queries(&BackwardKernel::finish_queries);
  if (problem.dsinks != nullptr) differentiate_sinks(problem, sums.statistics);
}

}  // namespace spanattn::cpu

// The backward pass's jobs. Each owns a row of keys, and takes turns with the others to add to dq.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "cpu/levels.hpp"
#include "cpu/listed.hpp"
#include "cpu/passes.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"
#include "cpu/turns.hpp"
#include "plan/arena.hpp"

namespace spanattn::cpu {
namespace {

using plan::Interval;

constexpr int kWidestVector = 16;

QuerySums lay_out(const Problem& problem, Arena& arena) {
  const int pitch = ceil_div(problem.q.size, kWidestVector) * kWidestVector;
  return {arena.take<QueryStatistics>(problem.q.vectors()), arena.take<float>(problem.q.vectors() * pitch), pitch};
}

std::span<const Addend> addends_of(const Problem& problem) {
  return std::span(problem.options.addends).first(problem.options.addend_count);
}

// The axes along which jobs may add to the same cells of an addend's gradient.
struct SharedAxes {
  explicit SharedAxes(const Problem& problem) {
    for (const Addend& addend : addends_of(problem)) {
      if (addend.gradient.data == nullptr) continue;
      batch = batch || (addend.gradient.batch_stride == 0 && problem.k.batch > 1);
      heads = heads || (addend.gradient.head_stride == 0 && problem.k.heads > 1);
      keys = keys || addend.gradient.key_stride == 0;
    }
  }

  [[nodiscard]] bool any() const { return batch || heads || keys; }

  bool batch = false;
  bool heads = false;
  bool keys = false;
};

struct BackwardJob {
  const plan::Segment* segment;
  int row;
  int key_head;
  Turn dq;       // a step for each query head and tile
  Turn addends;  // whole jobs take turns
};

// Neighbouring tickets are of different heads where there are enough, so that threads seldom wait for each other.
std::deque<BackwardJob> list_jobs(const Problem& problem, const std::vector<plan::Segment>& segments) {
  const SharedAxes shared(problem);
  const int heads_abreast = shared.heads ? 1 : thread_count(problem);
  std::deque<BackwardJob> jobs;
  std::map<std::array<int, 3>, const Turn*> last_to_add;
  for (const plan::Segment& segment : segments) {
    for (Interval heads; heads.end < problem.k.heads;) {
      heads = Interval{heads.end, problem.k.heads}.slice(0, heads_abreast);
      for (int row = 0; row < count_rows(segment); ++row) {
        for (int head = heads.begin; head < heads.end; ++head) {
          const Turn* previous_row = row == 0 ? nullptr : &jobs[jobs.size() - heads.size()].dq;
          BackwardJob& job = jobs.emplace_back();
          job.segment = &segment;
          job.row = row;
          job.key_head = head;
          job.dq.follow(previous_row);
          if (!shared.any() || segment.sequence.keys.empty()) continue;
          const std::array cells{shared.batch ? 0 : segment.sequence.batch, shared.heads ? 0 : head,
                                 shared.keys ? 0 : segment.sequence.queries.begin + row * kTileRows};
          job.addends.follow(std::exchange(last_to_add[cells], &job.addends));
        }
      }
    }
  }
  return jobs;
}

// Queries are visited from the last, so that under a band each row of keys is ahead of the next from its start.
void run_job(const Problem& problem, const plan::Plan& plan, BackwardJob& job, BackwardKernel& kernel,
             TileReader& reader) {
  const plan::Sequence& sequence = job.segment->sequence;
  const int group = problem.q.heads / problem.k.heads;
  job.addends.wait_for_all_steps();
  kernel.begin({sequence, sequence.queries.slice(job.row * kTileRows, kTileRows), {job.key_head, job.key_head + 1}});
  for (int head = job.key_head * group; head < (job.key_head + 1) * group; ++head) {
    const plan::WorkItem item = item_at(problem, plan, *job.segment, job.row, head);
    reader.start(item, item.tiles, TileReader::Order::kFalling);
    while (const std::optional tile = reader.next()) {
      const int64_t step = int64_t{head} * plan::kMaxTokens + (plan::kMaxTokens - tile->columns.begin);
      job.dq.skip_to(step);
      kernel.differentiate(*tile, head);
      job.dq.wait_for(step);
      kernel.add_to_dq();
    }
  }
  job.dq.finish();
  job.addends.finish();
  kernel.finish();
}

void run_jobs(const Problem& problem, const plan::Plan& plan, const QuerySums& sums,
              const std::vector<plan::Segment>& segments) {
  const Kernels& kernels = current_level().kernels_for(problem.q.dtype);
  std::deque jobs = list_jobs(problem, segments);
  share_jobs(problem, jobs.size(), [&](Tickets& tickets) {
    // All memory is taken before any ticket: a job that failed half-way would leave others waiting.
    const std::unique_ptr<BackwardKernel> kernel(kernels.new_backward(problem, sums));
    TileReader reader(problem, plan);
    while (const std::optional ticket = tickets.take()) run_job(problem, plan, jobs[*ticket], *kernel, reader);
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

  const auto for_all_queries = [&](auto step) {
    const plan::KeyTiles tiles{{0, problem.q.tokens}, kTileColumns};
    const size_t heads = problem.q.heads;
    share_jobs(problem, heads * tiles.count() * problem.q.batch, [&](Tickets& tickets) {
      const std::unique_ptr<BackwardKernel> kernel(kernels.new_backward(problem, sums));
      while (const std::optional index = tickets.take()) {
        const size_t tile = *index / heads;
        std::invoke(step, kernel, static_cast<int>(tile / tiles.count()), static_cast<int>(*index % heads),
                    tiles.keys_of(static_cast<int>(tile % tiles.count())));
      }
    });
  };

  for_all_queries(&BackwardKernel::begin_queries);
  for (const Addend& addend : addends_of(problem)) {
    if (!problem.accumulates) std::fill_n(static_cast<float*>(addend.gradient.data), addend.gradient_size, 0.0F);
  }
  problem.listing ? listed_gradients(problem, sums) : run_jobs(problem, plan, sums, segments_of(plan));
  for_all_queries(&BackwardKernel::finish_queries);
  if (problem.dsinks != nullptr) differentiate_sinks(problem, sums.statistics);
}

}  // namespace spanattn::cpu

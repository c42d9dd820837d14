#include "cpu/backward_jobs.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "cpu/threads.hpp"

namespace spanattn::cpu {
namespace {

using plan::Interval;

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

}  // namespace

// Neighbouring tickets are of different heads where there are enough, so that threads seldom wait for each other.
std::vector<BackwardJob> list_backward_jobs(const Problem& problem, const std::vector<plan::Segment>& segments) {
  const SharedAxes shared(problem);
  const int threads = thread_count(problem);
  const int heads_abreast = shared.heads ? 1 : threads;
  size_t count = 0;
  for (const plan::Segment& segment : segments) count += size_t{1} * count_rows(segment) * problem.k.heads;
  const bool all_threads_work = std::cmp_greater_equal(count, threads) && !shared.any();
  std::vector<BackwardJob> jobs(count);
  BackwardJob* job = jobs.data();
  std::map<std::array<int, 3>, const Turn*> last_to_add;
  for (const plan::Segment& segment : segments) {
    for (Interval heads; heads.end < problem.k.heads;) {
      heads = Interval{heads.end, problem.k.heads}.slice(0, heads_abreast);
      for (int row = 0; row < count_rows(segment); ++row) {
        for (int head = heads.begin; head < heads.end; ++head, ++job) {
          job->segment = &segment;
          job->row = row;
          job->key_head = head;
          job->owns_queries = all_threads_work && count_rows(segment) == 1;
          job->dq.follow(row == 0 ? nullptr : &(job - heads.size())->dq);
          if (!shared.any() || segment.sequence.keys.empty()) continue;
          const std::array cells{shared.batch ? 0 : segment.sequence.batch, shared.heads ? 0 : head,
                                 shared.keys ? 0 : segment.sequence.queries.begin + row * kTileRows};
          job->addends.follow(std::exchange(last_to_add[cells], &job->addends));
        }
      }
    }
  }
  return jobs;
}

std::vector<QueryTile> list_unowned(const Problem& problem, std::span<const BackwardJob> jobs) {
  if (problem.q.vectors() == 0) return {};
  std::vector<const plan::Sequence*> owned;
  for (const BackwardJob& job : jobs) {
    const plan::Sequence& sequence = job.segment->sequence;
    if (job.owns_queries && job.key_head == 0 && !sequence.keys.empty()) owned.push_back(&sequence);
  }
  std::ranges::sort(owned, {}, [](const plan::Sequence* each) { return std::pair(each->batch, each->keys.begin); });

  std::vector<QueryTile> unowned;
  const auto add = [&](int batch, Interval gap) {
    const plan::KeyTiles tiles{gap, kTileColumns};
    for (int tile = 0; tile < tiles.count(); ++tile) unowned.push_back({batch, tiles.keys_of(tile)});
  };
  auto next = owned.begin();
  for (int batch = 0; batch < problem.q.batch; ++batch) {
    int first = 0;
    for (; next != owned.end() && (*next)->batch == batch; ++next) {
      add(batch, {first, (*next)->keys.begin});
      first = (*next)->keys.end;
    }
    add(batch, {first, problem.q.tokens});
  }
  return unowned;
}

}  // namespace spanattn::cpu

// The forward pass's jobs. How a sequence is cut up follows from its own lengths and mask, never from the threads.
#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "cpu/bundle.hpp"
#include "cpu/listed.hpp"
#include "cpu/passes.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"

namespace spanattn::cpu {
namespace {

using plan::Interval;

// A sequence with fewer jobs than this splits its keys too, into shares of at least kLeastShare.
constexpr int64_t kEnoughJobs = 256;
constexpr int64_t kLeastShare = 1024;
// Also at least this many keys for each query that reads them, which keeps partial results far smaller than k and v.
constexpr int64_t kLeastKeysPerQuery = 16;

struct ForwardJob {
  const plan::Segment* segment;
  int row;
  Interval heads;
  int share = 0;
  int shares = 1;
  size_t first_partial = 0;  // of share 0
};

struct Jobs {
  std::vector<ForwardJob> list;
  size_t partials_size = 0;
};

int count_shares(const plan::WorkItem& item, int64_t jobs, int group) {
  const int64_t least =
      greater(kLeastShare,
              kLeastKeysPerQuery * lesser<int64_t>(int64_t{group} * item.sequence.queries.size(), plan::kMaxTokens));
  return clamp_to(lesser(int64_t{item.tiles.size()} * kTileColumns / least, ceil_div(kEnoughJobs, jobs)), 1, INT32_MAX);
}

// Head by head, so that threads share keys in the cache; later rows first, since causal masks make them the longer.
Jobs list_jobs(const Problem& problem, const plan::Plan& plan, const std::vector<plan::Segment>& segments) {
  Jobs jobs;
  if (problem.q.heads == 0) return jobs;
  const int group = problem.q.heads / problem.k.heads;
  for (const plan::Segment& segment : segments) {
    const int most_heads = clamp_to(kTileRows / segment.sequence.queries.size(), 1, group);
    const int64_t unsplit = int64_t{count_rows(segment)} * problem.k.heads * ceil_div(group, most_heads);
    for (Interval heads; heads.end < problem.q.heads;) {
      const Interval rest{heads.end, (heads.end / group + 1) * group};
      heads = rest.slice(0, plan.pattern_heads > 1 ? 1 : most_heads);
      for (int row = count_rows(segment) - 1; row >= 0; --row) {
        const plan::WorkItem item = item_at(problem, plan, segment, row, heads.begin);
        const int shares = count_shares(item, unsplit, group);
        for (int share = 0; share < shares; ++share) {
          jobs.list.push_back({&segment, row, heads, share, shares, jobs.partials_size});
        }
        if (shares == 1) continue;
        jobs.partials_size +=
            size_t{1} * shares * item.region.queries.size() * heads.size() * ForwardRows::partial_size(problem);
      }
    }
  }
  return jobs;
}

Interval tiles_of(const ForwardJob& job, Interval tiles) {
  const auto start_of = [&](int64_t share) {
    return tiles.begin + static_cast<int>(share * tiles.size() / job.shares);
  };
  return {start_of(job.share), start_of(job.share + 1)};
}

// Neighbouring jobs that read the same keys. They get shorter towards the end, so that all threads finish together.
std::vector<std::span<const ForwardJob>> list_bundles(const Problem& problem, std::span<const ForwardJob> jobs) {
  const auto key_head_of = [&](const ForwardJob& job) { return job.heads.begin / (problem.q.heads / problem.k.heads); };
  const int threads = thread_count(problem);
  std::vector<std::span<const ForwardJob>> bundles;
  for (; !jobs.empty(); jobs = jobs.subspan(bundles.back().size())) {
    const ForwardJob& first = jobs.front();
    const std::span most = jobs.first(clamp_to(std::ssize(jobs) / (2 * threads - 1), 1, kMaxBundle));
    const auto is_apart = [&](const ForwardJob& job) {
      return job.segment != first.segment || key_head_of(job) != key_head_of(first) || job.share != first.share;
    };
    bundles.emplace_back(most.begin(), std::ranges::find_if(most, is_apart));
  }
  return bundles;
}

}  // namespace

void forward(const Problem& problem, const plan::Plan& plan) {
  if (problem.listing) return listed_forward(problem);
  const std::vector segments = segments_of(plan);
  const Jobs jobs = list_jobs(problem, plan, segments);
  const std::vector bundles = list_bundles(problem, jobs.list);
  std::vector<float> partials(jobs.partials_size);
  std::vector<std::atomic<int>> saved_shares(partials.empty() ? 0 : jobs.list.size());  // at each share 0

  const auto finish = [&](const ForwardJob& job, const Rows& rows, ForwardRows& kernel) {
    if (job.shares > 1) {
      const auto partial_of = [&](size_t share) {
        return &partials[job.first_partial + share * rows.count() * ForwardRows::partial_size(problem)];
      };
      kernel.save(partial_of(job.share));
      // Whichever share ends last merges them all, in their own order.
      if (++saved_shares[&job - jobs.list.data() - job.share] < job.shares) return;
      kernel.begin(rows);
      for (int share = 0; share < job.shares; ++share) kernel.merge(partial_of(share));
    }
    kernel.finish();
  };
  const auto run = [&](std::span<const ForwardJob> own, Bundle& bundle) {
    for (int n = 0; n < std::ssize(own); ++n) {
      const plan::WorkItem item = item_at(problem, plan, *own[n].segment, own[n].row, own[n].heads.begin);
      bundle.begin(n, item, own[n].heads, tiles_of(own[n], item.tiles));
    }
    bundle.attend();
    for (int n = 0; n < std::ssize(own); ++n) finish(own[n], bundle.rows(n), bundle.member(n));
  };
  const std::vector runs = list_runs(problem, std::span(bundles), [](std::span<const ForwardJob> own) {
    const plan::Sequence& sequence = own[0].segment->sequence;
    return std::ssize(own) * (int64_t{sequence.queries.size()} * own[0].heads.size() + sequence.keys.size());
  });
  share_jobs(problem, runs.size(), [&](Tickets& tickets) {
    Bundle bundle(problem, plan);
    while (const std::optional ticket = tickets.take()) {
      for (const std::span own : runs[*ticket]) run(own, bundle);
    }
  });
}

}  // namespace spanattn::cpu

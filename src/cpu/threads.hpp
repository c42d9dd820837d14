// Sharing jobs among OpenMP's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/problem.hpp"

namespace spanattn::cpu {

// The numbers below a count, each handed out once, in rising order.
class Tickets {
 public:
  explicit Tickets(size_t count) : count_(count) {}

  std::optional<size_t> take() {
    const size_t ticket = next_.fetch_add(1, std::memory_order_relaxed);
    return ticket < count_ ? std::optional(ticket) : std::nullopt;
  }

 private:
  size_t count_;
  std::atomic<size_t> next_ = 0;
};

int thread_count(const Problem& problem);

// A longer job is a run by itself.
inline constexpr int64_t kRunTokens = 2048;

// Cuts jobs into runs, each for one ticket. Neighbouring short jobs use neighbouring memory, which threads that took
// them in turn would pass back and forth. Runs get shorter towards the end, so that all threads finish together.
template <class Job, class TokensOf>
std::vector<std::span<Job>> list_runs(const Problem& problem, std::span<Job> jobs, const TokensOf& tokens_of) {
  const int threads = thread_count(problem);
  std::vector<std::span<Job>> runs;
  for (; !jobs.empty(); jobs = jobs.subspan(runs.back().size())) {
    const size_t most = jobs.size() / threads;
    size_t count = 1;
    int64_t tokens = tokens_of(jobs[0]);
    while (count < most && (tokens += tokens_of(jobs[count])) <= kRunTokens) ++count;
    runs.push_back(jobs.first(count));
  }
  return runs;
}

// Runs `work` on each of up to `jobs` threads, all with the same rounding, and rethrows an exception of any.
void share_jobs(const Problem& problem, size_t jobs, const std::function<void(Tickets&)>& work);

}  // namespace spanattn::cpu

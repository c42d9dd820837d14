// Sharing jobs among OpenMP's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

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

// Runs `work` on each of up to `jobs` threads, all with the same rounding, and rethrows an exception of any.
void share_jobs(const Problem& problem, size_t jobs, const std::function<void(Tickets&)>& work);

}  // namespace spanattn::cpu

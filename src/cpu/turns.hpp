// Makes jobs that add to the same numbers do so in the order of their tickets, whichever threads run them.
//
// Such jobs form a chain. Each goes through numbered steps in rising order, skipping any, and two jobs can only meet in
// equal steps. A job waits only for earlier tickets, which running threads hold, so none waits for ever.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace spanattn::cpu {

// A job's place in a chain.
class Turn {
 public:
  void follow(const Turn* previous) { previous_ = previous; }

  // Says that this job has nothing left to add before `step`.
  void skip_to(int64_t step) { step_.store(step, std::memory_order_release); }

  // Returns once every earlier job is past `step`.
  void wait_for(int64_t step) const {
    for (const Turn* turn = previous_; turn != nullptr; turn = turn->previous_) {
      while (turn->step() <= step) std::this_thread::yield();
      if (turn->step() == kAllDone) break;
    }
  }

  void wait_for_all_steps() const { wait_for(kDone - 1); }

  void finish() {
    const Turn* turn = previous_;
    while (turn != nullptr && turn->step() == kDone) turn = turn->previous_;
    skip_to(turn == nullptr || turn->step() == kAllDone ? kAllDone : kDone);
  }

 private:
  static constexpr int64_t kDone = INT64_MAX - 1;
  static constexpr int64_t kAllDone = INT64_MAX;  // as is every earlier job, so that no search need go further

  [[nodiscard]] int64_t step() const { return step_.load(std::memory_order_acquire); }

  const Turn* previous_ = nullptr;
  std::atomic<int64_t> step_ = 0;
};

}  // namespace spanattn::cpu

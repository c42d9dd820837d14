#include "cpu/threads.hpp"

#include <cfenv>
#include <exception>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// <omp.h> belongs to one compiler, and other tools cannot read it.
extern "C" int omp_get_max_threads();

namespace spanattn::cpu {
namespace {

// OpenMP ends the process if it cannot start a thread.
constexpr int kMaxThreads = 1024;

// Each thread has its own floating-point modes, and no result may show which thread computed it.
class FixedRounding {
 public:
  FixedRounding() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
    // Tiny probabilities give subnormal products, each of which can take a hundred cycles.
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
  }
  FixedRounding(const FixedRounding&) = delete;
  FixedRounding& operator=(const FixedRounding&) = delete;
  ~FixedRounding() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

}  // namespace

int thread_count(const Problem& problem) {
  return lesser(problem.threads > 0 ? problem.threads : omp_get_max_threads(), kMaxThreads);
}

void share_jobs(const Problem& problem, size_t jobs, const std::function<void(Tickets&)>& work) {
  Tickets tickets(jobs);
  Tickets places(jobs);
  std::exception_ptr failure;
  // The whole team or none: OpenMP ends the threads that a smaller team leaves out, and torch must start them again.
#pragma omp parallel num_threads(thread_count(problem)) if (jobs > 1)
  if (places.take()) {
    try {
      const FixedRounding rounding;
      work(tickets);
    } catch (...) {
#pragma omp critical(spanattn_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace spanattn::cpu

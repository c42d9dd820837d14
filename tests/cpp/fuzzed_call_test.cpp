// The fuzzer's calls, from seeds. libFuzzer's own follow addresses and threads, and so differ from run to run.
#include "fuzzed_call.hpp"

#include <gtest/gtest.h>

namespace spanattn::testing {
namespace {

TEST(FuzzedCalls, AreRefusedOrWriteEveryResult) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937_64 random(seed);
    // As where a fuzzer's bytes run out. The lowest choices are the empty and the plain ones.
    int64_t choices_left = 1 + seed % 600;
    const uint64_t eighths_lowest = seed % 7;
    fuzz([&](int64_t lowest, int64_t highest) {
      const bool is_lowest = choices_left-- <= 0 || random() % 8 < eighths_lowest;
      return is_lowest ? lowest : std::uniform_int_distribution(lowest, highest)(random);
    });
  }
  unsetenv("SPANATTN_CPU_LEVEL");
}

}  // namespace
}  // namespace spanattn::testing

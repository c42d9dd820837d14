// libFuzzer's target, for `make fuzz`.
#include <fuzzer/FuzzedDataProvider.h>

#include "fuzzed_call.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider provider(data, size);
  spanattn::testing::fuzz(
      [&](int64_t lowest, int64_t highest) { return provider.ConsumeIntegralInRange(lowest, highest); });
  return 0;
}

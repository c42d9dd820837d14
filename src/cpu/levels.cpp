#include "cpu/levels.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"

namespace spanattn::cpu {

// Defined here, so that the code that all levels share is the baseline's.
ForwardKernel::~ForwardKernel() = default;
BackwardKernel::~BackwardKernel() = default;

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}

namespace {

#ifdef __x86_64__
// Every processor with the other two has F16C, which not every compiler can ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#ifdef SPANATTN_EMULATE_AVX512
bool has_avx512() { return has_avx2(); }
bool has_avx512_bf16() { return has_avx2(); }
#else
bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }
#endif
#endif

// Highest first.
constexpr std::array kLevels{
#ifdef __x86_64__
    Level{"avx512_bf16", has_avx512_bf16, &avx512::kKernels, &avx512_bf16::kKernels},
    Level{"avx512", has_avx512, &avx512::kKernels, &avx512::kKernels},
    Level{"avx2", has_avx2, &avx2::kKernels, &avx2::kKernels},
#endif
    Level{"baseline", [] { return true; }, &baseline::kKernels, &baseline::kKernels},
};

}  // namespace

const Level& current_level() {
  const char* variable = std::getenv("SPANATTN_CPU_LEVEL");
  const std::string_view wanted = variable == nullptr ? "" : variable;
  std::string supported;
  for (const Level& level : kLevels) {
    if (!level.is_supported()) continue;
    if (wanted.empty() || wanted == level.name) return level;
    supported += join(supported.empty() ? "" : " or ", level.name);
  }
  bad_value("SPANATTN_CPU_LEVEL is \"", wanted, "\"; on this processor it must be ", supported);
}

}  // namespace spanattn::cpu

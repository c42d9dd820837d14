#include "cpu/levels.hpp"

#include <array>
#include <cstdlib>

#include "core/error.hpp"

namespace spanattn::cpu {

// Defined here, so that the code that all levels share is the baseline's.
ForwardRows::~ForwardRows() = default;
ForwardKernel::~ForwardKernel() = default;
BackwardKernel::~BackwardKernel() = default;
ListedKernel::~ListedKernel() = default;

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
namespace amx {
extern const Kernels kKernels;
}

namespace {

// Highest first.
constexpr std::array kLevels{
#ifdef __x86_64__
    Level{.name = "amx",
          .runs_on = [](const Processor& processor) { return processor.has_amx && processor.permits_amx(); },
          .kernels = &avx512::kKernels,
          .bfloat16_kernels = &amx::kKernels},
    Level{.name = "avx512_bf16",
          .runs_on = [](const Processor& processor) { return processor.has_avx512_bf16; },
          .kernels = &avx512::kKernels,
          .bfloat16_kernels = &avx512_bf16::kKernels,
          .is_slow_on_intel = true},  // on a Xeon, two thirds of the speed of float32 products
    Level{.name = "avx512",
          .runs_on = [](const Processor& processor) { return processor.has_avx512; },
          .kernels = &avx512::kKernels,
          .bfloat16_kernels = &avx512::kKernels},
    Level{.name = "avx2",
          .runs_on = [](const Processor& processor) { return processor.has_avx2; },
          .kernels = &avx2::kKernels,
          .bfloat16_kernels = &avx2::kKernels},
#endif
    Level{.name = "baseline",
          .runs_on = [](const Processor&) { return true; },
          .kernels = &baseline::kKernels,
          .bfloat16_kernels = &baseline::kKernels},
};

}  // namespace

const Level& choose_level(const Processor& processor, std::string_view wanted) {
  for (const Level& level : kLevels) {
    const bool suits = wanted.empty() ? !(level.is_slow_on_intel && processor.is_intel) : wanted == level.name;
    if (suits && level.runs_on(processor)) return level;
  }
  std::string supported;
  for (const Level& level : kLevels) {
    if (level.runs_on(processor)) supported += join(supported.empty() ? "" : " or ", level.name);
  }
  bad_value("SPANATTN_CPU_LEVEL is \"", wanted, "\"; on this processor it must be ", supported);
}

const Level& current_level() {
  const char* variable = std::getenv("SPANATTN_CPU_LEVEL");
  return choose_level(this_processor(), variable == nullptr ? "" : variable);
}

}  // namespace spanattn::cpu

// Which build of the kernels runs.
#pragma once

#include <string_view>

#include "cpu/kernels.hpp"
#include "cpu/processor.hpp"

namespace spanattn::cpu {

struct Level {
  const char* name;
  bool (*runs_on)(const Processor&);
  const Kernels* kernels;  // for float32 and float16
  const Kernels* bfloat16_kernels;
  bool is_slow_on_intel = false;

  [[nodiscard]] const Kernels& kernels_for(int dtype) const {
    return dtype == SPANATTN_BFLOAT16 ? *bfloat16_kernels : *kernels;
  }
};

// The one that is wanted, or with no name the fastest that runs on the processor. Throws if the wanted one does not.
const Level& choose_level(const Processor& processor, std::string_view wanted);

// For this processor and SPANATTN_CPU_LEVEL.
const Level& current_level();

}  // namespace spanattn::cpu

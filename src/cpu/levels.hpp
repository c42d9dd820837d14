// Which build of the kernels runs.
#pragma once

#include "cpu/kernels.hpp"

namespace spanattn::cpu {

struct Level {
  const char* name;
  bool (*is_supported)();
  const Kernels* kernels;  // for float32 and float16
  const Kernels* bfloat16_kernels;

  [[nodiscard]] const Kernels& kernels_for(int dtype) const {
    return dtype == SPANATTN_BFLOAT16 ? *bfloat16_kernels : *kernels;
  }
};

// The one that SPANATTN_CPU_LEVEL names, or else the highest that this processor supports. Throws if the variable names
// one that cannot run here.
const Level& current_level();

}  // namespace spanattn::cpu

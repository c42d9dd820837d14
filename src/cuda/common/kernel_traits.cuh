// What the configurations of all attention kernels have in common.
#pragma once

#include "cuda/common/swizzled_tile.cuh"
#include "cuda/kernel_image.hpp"

namespace spanattn::cuda {

// A configuration as constants that device code can read. Each kernel adds its own.
template <spanattn_dtype kDtype, const auto& kConfig>
struct KernelTraits {
  static constexpr ptx::Element kElement = element_of(kDtype);
  static constexpr bool kIsGeneral = kConfig.is_general;
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kValueSize = kConfig.value_size;

  // Completes `own`, which says what is particular to the kernel.
  template <class Shared, class Params>
  static KernelImage image(void (*function)(Params), KernelImage own) {
    own.dtype = kDtype;
    own.head_size = kHeadSize;
    own.value_size = kValueSize;
    own.is_general = kIsGeneral;
    own.tile = kConfig.tile();
    own.function = reinterpret_cast<const void*>(function);
    own.shared_bytes = sizeof(Shared);
    return own;
  }
};

}  // namespace spanattn::cuda

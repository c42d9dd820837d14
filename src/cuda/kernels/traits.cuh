// What the configurations of all attention kernels have in common.
#pragma once

#include "cuda/kernels/image.hpp"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::cuda {

// A configuration as constants that device code can read. Each kernel adds its own.
template <spanattn_dtype kDtype, const auto& kConfig>
struct KernelTraits {
  static constexpr ptx::Element kElement = element_of<kDtype>();
  static constexpr bool kIsGeneral = kConfig.row().is_general;
  static constexpr int kHeadSize = kConfig.head_size;
  static constexpr int kValueSize = kConfig.value_size;

  template <class Shared, class Params, class CommonParams>
  static KernelImage image(void (*function)(Params), Launcher<CommonParams> launcher) {
    static_assert(kConfig.row().dtypes.has(kDtype));
    static_assert(ceil_div<size_t>(sizeof(Shared), 1024) == kConfig.shared_kib,
                  "the configuration's shared_kib is stale");
    return {reinterpret_cast<const void*>(function), sizeof(Shared), launcher};
  }
};

}  // namespace spanattn::cuda

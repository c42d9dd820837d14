// A row of the kernel table as compiled for one dtype, and its launch.
#pragma once

#include <map>
#include <string_view>
#include <utility>
#include <variant>

#include "cuda/host/grid.hpp"
#include "cuda/kernels/params.hpp"

namespace spanattn::cuda {

// Adds to the parameters what the kernel needs beyond them, and launches it.
template <class Params>
using Launcher = void (*)(const Kernel& kernel, const Grid& grid, const Params& params);

template <class Params>
void launch_as_given(const Kernel& /*kernel*/, const Grid& grid, const Params& params) {
  grid.launch(&params);
}

struct KernelImage {
  const void* function;
  int shared_bytes;
  std::variant<Launcher<ForwardParams>, Launcher<MixedParams>, Launcher<EightBitParams>, Launcher<BackwardParams>,
               Launcher<ListedBackwardParams>>
      launcher;
};

// By the row's name and the dtype. cmake/Kernels.cmake generates its definition.
using KernelImages = std::map<std::pair<std::string_view, int>, KernelImage>;
const KernelImages& kernel_images();

}  // namespace spanattn::cuda

#include "cuda/host/grid.hpp"

#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/host/device.hpp"
#include "cuda/host/runtime.hpp"

namespace spanattn::cuda {
namespace {

void allow_shared_memory(const Grid& grid) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, bool> is_allowed;
  const std::scoped_lock lock(mutex);
  bool& allowed = is_allowed[{grid.function, grid.problem.device.index}];
  if (allowed) return;
  check(cudaFuncSetAttribute(grid.function, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "loading the attention kernel");
  allowed = true;
}

}  // namespace

void Grid::launch(const void* params) const {
  allow_shared_memory(*this);
  const bool is_early = starts_early && describe(problem.device).capability / 10 == 9;
  const auto blocks = static_cast<unsigned>(cluster_blocks);
  std::array attributes{
      cudaLaunchAttribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}},
      cudaLaunchAttribute{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}}};
  const cudaLaunchConfig_t shape{.gridDim = dim3(clusters * blocks),
                                 .blockDim = dim3(threads),
                                 .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                 .stream = static_cast<cudaStream_t>(problem.stream),
                                 .attrs = attributes.data(),
                                 .numAttrs = blocks > 1 ? 2U
                                             : is_early ? 1U
                                                        : 0U};
  void* argument = const_cast<void*>(params);  // the runtime only copies it
  check(cudaLaunchKernelExC(&shape, function, &argument), "launching the attention kernel");
}

}  // namespace spanattn::cuda

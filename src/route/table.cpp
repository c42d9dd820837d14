// The kernel table. cmake/Kernels.cmake reads it too, and compiles each GPU kernel that it lists.
#include "route/table.hpp"

#include <array>

#include "cpu/config.hpp"
#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/sm80_backward/config.hpp"
#include "cuda/kernels/sm80_eight_bit/config.hpp"
#include "cuda/kernels/sm80_forward/config.hpp"
#include "cuda/kernels/sm90_backward/config.hpp"
#include "cuda/kernels/sm90_eight_bit/config.hpp"
#include "cuda/kernels/sm90_forward/config.hpp"

namespace spanattn::route {
namespace {

// What the Python package does with PyTorch's operations.
constexpr Kernel portable_row(Pass pass) {
  using enum Feature;
  constexpr Features kBoth{kBias,         kSoftcap,        kAlibi,      kSinks,        kDropout,       kPattern,
                           kAdditiveMask, kLongExpression, kHugeOutput, kNoQueryHeads, kDeterministic, kPart};
  const bool is_forward = pass == Pass::kForward;
  return {.name = is_forward ? "portable::forward" : "portable::backward",
          .backends = {SPANATTN_PORTABLE},
          .pass = pass,
          .dtypes = {SPANATTN_BFLOAT16, SPANATTN_FLOAT16, SPANATTN_FLOAT32, SPANATTN_FLOAT64},
          .least_head_size = 0,
          .head_size = INT32_MAX,
          .value_size = INT32_MAX,
          .features = kBoth | (is_forward ? Features{kMerging} : Features{kAddendGradient, kOrderedAddendGradient}),
          .key_sources = is_forward ? Set{KeySource::kContiguous, KeySource::kPaged} : Set{KeySource::kContiguous},
          .is_general = true};
}

constexpr Kernel named(const char* name, Kernel kernel) {
  kernel.name = name;
  return kernel;
}

// A folder of src/cuda/kernels, and a configuration in its config.hpp.
#define GPU_KERNEL(folder, config) named(#config, (config).row())

constexpr std::array kKernels{
    GPU_KERNEL(sm90_forward, sm90::kHead64),
    GPU_KERNEL(sm90_forward, sm90::kHead64Sparse),
    GPU_KERNEL(sm90_forward, sm90::kHead128),
    GPU_KERNEL(sm90_forward, sm90::kHead128Sparse),
    GPU_KERNEL(sm90_forward, sm90::kHead128Paired),
    GPU_KERNEL(sm90_forward, sm90::kHead192),
    GPU_KERNEL(sm90_forward, sm90::kHead256),
    GPU_KERNEL(sm90_forward, sm90::kHead64General),
    GPU_KERNEL(sm90_forward, sm90::kHead128General),
    GPU_KERNEL(sm90_forward, sm90::kHead192General),
    GPU_KERNEL(sm90_forward, sm90::kHead256General),

    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit64),
    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit128),
    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit128Paired),

    GPU_KERNEL(sm90_backward, sm90::kBackward64),
    GPU_KERNEL(sm90_backward, sm90::kBackward128),
    GPU_KERNEL(sm90_backward, sm90::kBackward192),
    GPU_KERNEL(sm90_backward, sm90::kBackward256),
    GPU_KERNEL(sm90_backward, sm90::kBackward64General),
    GPU_KERNEL(sm90_backward, sm90::kBackward128General),
    GPU_KERNEL(sm90_backward, sm90::kBackward192General),
    GPU_KERNEL(sm90_backward, sm90::kBackward256General),

    GPU_KERNEL(sm80_forward, sm80::kForward64Large),
    GPU_KERNEL(sm80_forward, sm80::kForward128Large),
    GPU_KERNEL(sm80_forward, sm80::kForward64),
    GPU_KERNEL(sm80_forward, sm80::kForward128),
    GPU_KERNEL(sm80_forward, sm80::kForward192),
    GPU_KERNEL(sm80_forward, sm80::kForward256),
    GPU_KERNEL(sm80_forward, sm80::kForward64General),
    GPU_KERNEL(sm80_forward, sm80::kForward128General),
    GPU_KERNEL(sm80_forward, sm80::kForward192General),
    GPU_KERNEL(sm80_forward, sm80::kForward256General),

    GPU_KERNEL(sm80_eight_bit, sm80::kFp8Head64),
    GPU_KERNEL(sm80_eight_bit, sm80::kFp8Head128),
    GPU_KERNEL(sm80_eight_bit, sm80::kInt8Head64),
    GPU_KERNEL(sm80_eight_bit, sm80::kInt8Head128),
    GPU_KERNEL(sm80_eight_bit, sm80::kInt8Head128Large),

    GPU_KERNEL(sm80_backward, sm80::kBackward64Large),
    GPU_KERNEL(sm80_backward, sm80::kBackward128Large),
    GPU_KERNEL(sm80_backward, sm80::kBackward256Large),
    GPU_KERNEL(sm80_backward, sm80::kBackward64),
    GPU_KERNEL(sm80_backward, sm80::kBackward128),
    GPU_KERNEL(sm80_backward, sm80::kBackward192),
    GPU_KERNEL(sm80_backward, sm80::kBackward256),
    GPU_KERNEL(sm80_backward, sm80::kBackward64General),
    GPU_KERNEL(sm80_backward, sm80::kBackward128General),
    GPU_KERNEL(sm80_backward, sm80::kBackward192General),
    GPU_KERNEL(sm80_backward, sm80::kBackward256General),

    GPU_KERNEL(decode, sm80::kDecode64),
    GPU_KERNEL(decode, sm80::kDecode128),
    GPU_KERNEL(decode, sm80::kDecode192),
    GPU_KERNEL(decode, sm80::kDecode256),

    cpu::row(Pass::kForward),
    cpu::row(Pass::kBackward),
    portable_row(Pass::kForward),
    portable_row(Pass::kBackward),
};

}  // namespace

std::span<const Kernel> kernels() { return kKernels; }

}  // namespace spanattn::route

// The kernel table. cmake/Kernels.cmake reads it too, and compiles each GPU kernel that it lists.
#include "route/table.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "cpu/config.hpp"
#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/listed_backward/config.hpp"
#include "cuda/kernels/short_backward/config.hpp"
#include "cuda/kernels/short_forward/config.hpp"
#include "cuda/kernels/sm80_backward/config.hpp"
#include "cuda/kernels/sm80_eight_bit/config.hpp"
#include "cuda/kernels/sm80_forward/config.hpp"
#include "cuda/kernels/sm80_latent/config.hpp"
#include "cuda/kernels/sm90_backward/config.hpp"
#include "cuda/kernels/sm90_eight_bit/config.hpp"
#include "cuda/kernels/sm90_forward/config.hpp"
#include "cuda/kernels/sm90_latent/config.hpp"

namespace spanattn::route {
namespace {

// What the Python package does with PyTorch's operations. It stands in for the CPU's kernels, so it claims what they
// do.
constexpr Kernel portable_row(const char* name, Pass pass, bool is_listed) {
  using enum Feature;
  Kernel row = cpu::row(name, pass, is_listed);
  row.backends = {SPANATTN_PORTABLE};
  row.dtypes.add(SPANATTN_FLOAT64);
  row.head_size = row.value_size = INT32_MAX;
  row.features = row.features | Features{kLongExpression, kHugeOutput};
  row.tile = {};
  return row;
}

// The kernels of python/spanattn/triton, whose own table has their tiles. Those of float32 take twice the memory.
constexpr Kernel triton_row(const char* name, Pass pass, bool is_float32) {
  using enum Feature;
  const int largest_size = is_float32 ? 256 : 512;
  Kernel row{.name = name,
             .backends = {SPANATTN_TRITON},
             .pass = pass,
             .dtypes = is_float32 ? Set<int>{SPANATTN_FLOAT32} : Set<int>{SPANATTN_BFLOAT16, SPANATTN_FLOAT16},
             .head_size = largest_size,
             .value_size = largest_size,
             .features = {kPattern, kAdditiveMask, kLongExpression, kPart},
             .options = kScoreOptions | OptionNames{"deterministic"},
             .key_sources = {KeySource::kContiguous},
             .is_general = true};
  if (pass == Pass::kForward) {
    row.options = row.options | OptionNames{"merges", "max_scores"};
    row.key_sources.add(KeySource::kPaged);
  } else {
    row.features.add(kAddendGradient);
  }
  return row;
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
    GPU_KERNEL(sm90_forward, sm90::kHead96),
    GPU_KERNEL(sm90_forward, sm90::kHead128),
    GPU_KERNEL(sm90_forward, sm90::kHead128Sparse),
    GPU_KERNEL(sm90_forward, sm90::kHead128Paired),
    GPU_KERNEL(sm90_forward, sm90::kHead192),
    GPU_KERNEL(sm90_forward, sm90::kHead256),
    GPU_KERNEL(sm90_forward, sm90::kHead64General),
    GPU_KERNEL(sm90_forward, sm90::kHead128General),
    GPU_KERNEL(sm90_forward, sm90::kHead192General),
    GPU_KERNEL(sm90_forward, sm90::kHead256General),
    GPU_KERNEL(sm90_forward, sm90::kHead64OnlyAlibi),
    GPU_KERNEL(sm90_forward, sm90::kHead64OnlyAddends),
    GPU_KERNEL(sm90_forward, sm90::kHead64OnlyDropout),
    GPU_KERNEL(sm90_forward, sm90::kHead128OnlySoftcap),
    GPU_KERNEL(sm90_forward, sm90::kHead128OnlyAlibi),
    GPU_KERNEL(sm90_forward, sm90::kHead128OnlyAddends),
    GPU_KERNEL(sm90_forward, sm90::kHead128OnlyDropout),
    GPU_KERNEL(sm90_forward, sm90::kHead256OnlySoftcap),

    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit64),
    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit128),
    GPU_KERNEL(sm90_eight_bit, sm90::kEightBit128Paired),

    GPU_KERNEL(sm90_backward, sm90::kBackward64),
    GPU_KERNEL(sm90_backward, sm90::kBackward96),
    GPU_KERNEL(sm90_backward, sm90::kBackward128),
    GPU_KERNEL(sm90_backward, sm90::kBackward192),
    GPU_KERNEL(sm90_backward, sm90::kBackward256),
    GPU_KERNEL(sm90_backward, sm90::kBackward64General),
    GPU_KERNEL(sm90_backward, sm90::kBackward128General),
    GPU_KERNEL(sm90_backward, sm90::kBackward192General),
    GPU_KERNEL(sm90_backward, sm90::kBackward256General),
    GPU_KERNEL(sm90_backward, sm90::kBackward64OnlyDropout),
    GPU_KERNEL(sm90_backward, sm90::kBackward128OnlyDropout),
    GPU_KERNEL(sm90_backward, sm90::kBackward256OnlySoftcap),

    GPU_KERNEL(sm80_forward, sm80::kForward64Large),
    GPU_KERNEL(sm80_forward, sm80::kForward96Large),
    GPU_KERNEL(sm80_forward, sm80::kForward128Large),
    GPU_KERNEL(sm80_forward, sm80::kForward64),
    GPU_KERNEL(sm80_forward, sm80::kForward96),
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
    GPU_KERNEL(sm80_backward, sm80::kBackward96Large),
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
    GPU_KERNEL(decode, sm80::kListed64),
    GPU_KERNEL(decode, sm80::kListed128),
    GPU_KERNEL(decode, sm80::kListed256),
    GPU_KERNEL(decode, sm80::kE4m3Head64),
    GPU_KERNEL(decode, sm80::kE4m3Head128),
    GPU_KERNEL(decode, sm80::kE4m3Head256),

    GPU_KERNEL(short_forward, sm80::kShortForward64),
    GPU_KERNEL(short_forward, sm80::kShortForward128),
    GPU_KERNEL(short_backward, sm80::kShortBackward64),
    GPU_KERNEL(short_backward, sm80::kShortBackward128),

    GPU_KERNEL(listed_backward, sm80::kListedBackward64),
    GPU_KERNEL(listed_backward, sm80::kListedBackward128),
    GPU_KERNEL(listed_backward, sm80::kListedBackward256),

    GPU_KERNEL(sm90_latent, sm90::kLatent),
    GPU_KERNEL(sm90_latent, sm90::kLatentBytes),
    GPU_KERNEL(sm90_latent, sm90::kLatentOwnValues),
    GPU_KERNEL(sm80_latent, sm80::kLatent),

    cpu::row("cpu::forward", Pass::kForward, /*is_listed=*/false),
    cpu::row("cpu::backward", Pass::kBackward, false),
    cpu::row("cpu::listed_forward", Pass::kForward, true),
    cpu::row("cpu::listed_backward", Pass::kBackward, true),
    triton_row("triton::forward", Pass::kForward, /*is_float32=*/false),
    triton_row("triton::backward", Pass::kBackward, false),
    triton_row("triton::float32_forward", Pass::kForward, true),
    triton_row("triton::float32_backward", Pass::kBackward, true),
    portable_row("portable::forward", Pass::kForward, /*is_listed=*/false),
    portable_row("portable::backward", Pass::kBackward, false),
    portable_row("portable::listed_forward", Pass::kForward, true),
    portable_row("portable::listed_backward", Pass::kBackward, true),
};

// Small calls would notice a search of the whole table. Rows of one rank keep their order.
constexpr auto kSorted = [] {
  std::array<size_t, kKernels.size()> places{};
  std::iota(places.begin(), places.end(), 0);
  std::ranges::sort(places, {}, [](size_t n) { return std::tuple(kKernels[n].pass, rank_of(kKernels[n]), n); });
  auto sorted = kKernels;
  std::ranges::transform(places, sorted.begin(), [](size_t n) { return kKernels[n]; });
  return sorted;
}();

}  // namespace

std::span<const Kernel> kernels() { return kSorted; }

std::span<const Kernel> kernels_for(Pass pass) { return std::ranges::equal_range(kSorted, pass, {}, &Kernel::pass); }

}  // namespace spanattn::route

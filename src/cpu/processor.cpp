#include "cpu/processor.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace spanattn::cpu {
namespace {

Processor examine() {
  Processor processor;
#ifdef __x86_64__
  // Every processor with these two has F16C, which not every compiler can ask about.
  processor.has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef SPANATTN_EMULATE_AVX512
  processor.has_avx512 = processor.has_avx512_bf16 = processor.has_amx = processor.has_avx2;
  processor.permits_amx = [] { return true; };
#else
  processor.has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  processor.has_avx512_bf16 = processor.has_avx512 && __builtin_cpu_supports("avx512bf16");
  processor.is_intel = __builtin_cpu_is("intel");

  constexpr unsigned kAmxBf16AndTile = 1U << 22 | 1U << 24;
  unsigned unused[3] = {};
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused[0], &unused[1], &unused[2], &features);
  processor.has_amx = processor.has_avx512_bf16 && (features & kAmxBf16AndTile) == kAmxBf16AndTile;
#ifdef __linux__
  processor.permits_amx = [] {
    // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack. The answer holds for all threads.
    constexpr long kRequestPermission = 0x1023;
    constexpr long kTileData = 18;
    static const bool is_permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return is_permitted;
  };
#endif
#endif
#endif
  return processor;
}

}  // namespace

const Processor& this_processor() {
  static const Processor processor = examine();
  return processor;
}

}  // namespace spanattn::cpu

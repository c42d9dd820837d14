// Atomic accesses to global memory, and a prefetch.
#pragma once

#include "cuda/ptx/basic.cuh"

namespace spanattn::ptx {

// As far as L2.
SPANATTN_DEVICE void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

SPANATTN_DEVICE int load_acquire(const int* from) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(__cvta_generic_to_global(from)) : "memory");
  return value;
}

SPANATTN_DEVICE void store_release(int* to, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "r"(value) : "memory");
}

SPANATTN_DEVICE void count_release(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(__cvta_generic_to_global(count)) : "memory");
}

// Acquires what those who counted have released.
SPANATTN_DEVICE void await_count(const int* count, int least) {
  asm volatile(
      "{ .reg .pred p; .reg .s32 n; W: ld.acquire.gpu.global.s32 n, [%0]; setp.lt.s32 p, n, %1;"
      "  @p nanosleep.u32 500; @p bra W; }" ::"l"(__cvta_generic_to_global(count)),
      "r"(least)
      : "memory");
}

SPANATTN_DEVICE void add(float* sum, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(sum)), "f"(value));
}

// To an aligned four (sm90).
SPANATTN_DEVICE void add(float* sums, float4 values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(sums)), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w)
               : "memory");
}

SPANATTN_DEVICE void add_if(bool condition, float* sum, float value) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(int{condition}),
               "l"(__cvta_generic_to_global(sum)), "f"(value));
}

SPANATTN_DEVICE void add_if(bool condition, float* sums, float4 values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  const float each[] = {values.x, values.y, values.z, values.w};
  for (int n = 0; n < 4; ++n) add_if(condition, sums + n, each[n]);
#else
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{condition}),
      "l"(__cvta_generic_to_global(sums)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
#endif
}

// To an aligned pair (sm90).
SPANATTN_DEVICE void add_or_store(bool adds, float* to, float first, float second) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3};"
      "  @!p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(int{adds}),
      "l"(__cvta_generic_to_global(to)), "f"(first), "f"(second));
}

}  // namespace spanattn::ptx

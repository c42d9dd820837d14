// Atomic and predicated accesses to global memory.
#pragma once

#include "cuda/ptx/basic.cuh"

namespace spanattn::ptx {

SPANATTN_DEVICE int load_acquire(const int* from) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(__cvta_generic_to_global(from)) : "memory");
  return value;
}

// Several of these can be in flight at once, and then one fence_gpu() acquires for them all.
SPANATTN_DEVICE int load_relaxed(const int* from) {
  int value = 0;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(__cvta_generic_to_global(from)) : "memory");
  return value;
}

SPANATTN_DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

SPANATTN_DEVICE void await_zero(const int* counter) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 v; W: ld.acquire.gpu.global.s32 v, [%0]; setp.ne.s32 p, v, 0; @p bra W; }" ::"l"(
          __cvta_generic_to_global(counter))
      : "memory");
}

SPANATTN_DEVICE void store_release(int* to, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "r"(value) : "memory");
}

SPANATTN_DEVICE void add_release(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(__cvta_generic_to_global(counter)), "r"(amount)
               : "memory");
}

SPANATTN_DEVICE void add(float* sum, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(sum)), "f"(value));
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

SPANATTN_DEVICE void store_if(bool condition, void* to, float4 values) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{condition}),
      "l"(__cvta_generic_to_global(to)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

SPANATTN_DEVICE void store_if(bool condition, void* to, uint2 values) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{condition}),
               "l"(__cvta_generic_to_global(to)), "r"(values.x), "r"(values.y)
               : "memory");
}

// To an aligned pair (sm90).
SPANATTN_DEVICE void add_or_store(bool adds, float* to, float first, float second) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3};"
      "  @!p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(int{adds}),
      "l"(__cvta_generic_to_global(to)), "f"(first), "f"(second));
}

}  // namespace spanattn::ptx

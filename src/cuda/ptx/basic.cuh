// Arithmetic, and moves between fragments and shared memory.
#pragma once

#include <cstdint>

#define SPANATTN_DEVICE __device__ __forceinline__

namespace spanattn::ptx {

// The 16-bit types. Their values live in registers only as packed pairs.
enum class Element : uint8_t { kBfloat16, kFloat16 };

SPANATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

SPANATTN_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPANATTN_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPANATTN_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPANATTN_DEVICE float lesser_or_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <Element kElement, bool kClearsNegatives = false>
SPANATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair = 0;
  if constexpr (kClearsNegatives && kElement == Element::kBfloat16) {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kClearsNegatives) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kElement == Element::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Clamps each to its half's range.
SPANATTN_DEVICE uint32_t pack_int16(int low, int high) {
  uint32_t pair = 0;
  asm("cvt.pack.sat.s16.s32 %0, %1, %2;" : "=r"(pair) : "r"(high), "r"(low));
  return pair;
}

// Each half of the result is all ones if that number's top bit is set, and otherwise zero.
SPANATTN_DEVICE uint32_t spread_signs(uint32_t low, uint32_t high) {
  uint32_t pair = 0;
  asm("prmt.b32 %0, %1, %2, 0xFFBB;" : "=r"(pair) : "r"(low), "r"(high));
  return pair;
}

template <Element kElement>
SPANATTN_DEVICE float unpack(uint32_t pair, bool high) {
  if constexpr (kElement == Element::kBfloat16) return __uint_as_float(high ? pair & 0xFFFF0000U : pair << 16);
  float value = 0;
  if (high) {
    asm("{ .reg .b16 h; mov.b32 {_, h}, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "r"(pair));
  } else {
    asm("{ .reg .b16 h; mov.b32 {h, _}, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "r"(pair));
  }
  return value;
}

// `zeros` if both of the pair are finite, and otherwise NaN in that half.
template <Element kElement>
SPANATTN_DEVICE uint32_t keep_if_finite(uint32_t zeros, uint32_t pair) {
  if constexpr (kElement == Element::kBfloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(zeros) : "r"(pair), "r"(0));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(zeros) : "r"(pair), "r"(0));
  }
  return zeros;
}

// A 16 x 16 matrix as four registers a lane. Lane l gives the address of row l % 16, column 8 (l / 16).
SPANATTN_DEVICE void load_matrix(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

SPANATTN_DEVICE void store_matrix(uint32_t address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// `value`, but for its lowest bit. The compiler must take the result to change with `counter`.
SPANATTN_DEVICE int blur_lowest_bit(int value, uint32_t counter) {
  asm volatile("{ .reg .b32 t; shr.u32 t, %1, 31; or.b32 %0, %0, t; }" : "+r"(value) : "r"(counter));
  return value;
}

// Read anew each time, so that what is computed from it is not kept in registers across a loop.
SPANATTN_DEVICE int lane_afresh() {
  uint32_t lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % 32);
}

SPANATTN_DEVICE int thread_afresh() {
  uint32_t thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % 1024);
}

SPANATTN_DEVICE int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

SPANATTN_DEVICE uint64_t opaque(uint64_t value) {
  asm("" : "+l"(value));
  return value;
}

// A kernel launched with programmatic serialisation may start while the one before it runs. This waits for that one's
// end, and lets the next start as early in turn.
SPANATTN_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The same, for a kernel that need not wait.
SPANATTN_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Makes the compiler read again what it has written, instead of keeping it in registers.
SPANATTN_DEVICE void forget_memory() { asm volatile("" ::: "memory"); }

// Stops the compiler from moving a register's uses across this point, or from reusing it before.
SPANATTN_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
SPANATTN_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
SPANATTN_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
SPANATTN_DEVICE void pin(T (&values)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) pin(values[n]);
}

}  // namespace spanattn::ptx

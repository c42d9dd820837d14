// Small integer helpers for code that compiles for both host and device.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define SPANATTN_HD __host__ __device__ __forceinline__
#else
#define SPANATTN_HD inline
#endif

#ifdef __CUDA_ARCH__
#define SPANATTN_UNROLL _Pragma("unroll")
#define SPANATTN_NO_UNROLL _Pragma("unroll 1")
#else
#define SPANATTN_UNROLL
#define SPANATTN_NO_UNROLL
#endif

namespace spanattn {

template <class T>
SPANATTN_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SPANATTN_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// `low` wins if the bounds cross.
SPANATTN_HD constexpr int clamp_to(int64_t value, int low, int high) {
  return static_cast<int>(greater<int64_t>(lesser<int64_t>(value, high), low));
}

// For counts up to the type's limit, where `count + unit - 1` would overflow.
template <class T>
SPANATTN_HD constexpr T ceil_div(T count, T unit) {
  return count > 0 ? (count - 1) / unit + 1 : 0;
}

// The first of `count` numbers that passes a test which all later ones pass too, or `count`.
template <class Test>
SPANATTN_HD int first_that(int count, const Test& test) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (test(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The lowest `count` bits, for a count from 0 to 32.
SPANATTN_HD uint32_t low_bits(int count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0U, 0U, count);
#else
  return static_cast<uint32_t>((uint64_t{1} << count) - 1);
#endif
}

SPANATTN_HD uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // from the other form, ptxas adds a zero to each
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

SPANATTN_HD uint32_t low_half_minus(uint32_t word, uint32_t number) {
#ifdef __CUDA_ARCH__
  return __dp2a_lo(word, 1U, -number);  // one instruction
#else
  return (word & 0xFFFFU) - number;
#endif
}

// Shifts `bits` up, and puts the top bit of `value` below them.
SPANATTN_HD uint32_t append_sign(uint32_t bits, uint32_t value) {
#ifdef __CUDA_ARCH__
  return __funnelshift_l(value, bits, 1);
#else
  return bits << 1 | value >> 31;
#endif
}

SPANATTN_HD int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

SPANATTN_HD int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

// Returns the old value. The host planner is one thread.
SPANATTN_HD uint64_t fetch_add(uint64_t& counter, uint64_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), amount);
#else
  counter += amount;
  return counter - amount;
#endif
}

// The planner's functions are written for a team of threads that all make the same calls. On the device that is a warp
// or a block (cuda/tile/teams.cuh); on the host it is this.
struct SoloTeam {
  static int member() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static uint32_t ballot(bool vote) { return vote ? 1 : 0; }
  static uint32_t or_all(uint32_t bits) { return bits; }
  static int min_all(int value) { return value; }
  static int max_all(int value) { return value; }
  template <class T>
  static T broadcast(T value, int /*from*/) {
    return value;
  }
  // The scans fold `carry` into their result, and leave in it the team's total for the next round.
  static int inclusive_max(int value, int& carry) { return carry = greater(carry, value); }
  static uint64_t exclusive_sum(uint64_t value, uint64_t& carry) { return fetch_add(carry, value); }
};

}  // namespace spanattn

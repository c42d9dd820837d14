// A warp's matrix product, and the asynchronous copies that feed it (sm80 and later).
#pragma once

#include "cuda/ptx/basic.cuh"

namespace spanattn::ptx {

// d += a b, 16 x 8 x 16 with float32 sums. `d` has four values and `b` two.
template <Element kElement>
SPANATTN_DEVICE void mma(float* d, const uint32_t (&a)[4], const uint32_t* b) {
#define SPANATTN_MMA(TYPE)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kElement == Element::kBfloat16) {
    SPANATTN_MMA("bf16");
  } else {
    SPANATTN_MMA("f16");
  }
#undef SPANATTN_MMA
}

// The same for 16 x 8 x 32, with four bytes in each register.
SPANATTN_DEVICE void mma_int8(int* d, const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// From compute capability 8.9.
SPANATTN_DEVICE void mma_e4m3(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// As load_matrix, with each 8 x 8 quarter transposed.
SPANATTN_DEVICE void load_matrix_transposed(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

SPANATTN_DEVICE void store_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Reads only the first `given` bytes, and writes zeros for the rest.
SPANATTN_DEVICE void copy_chunk(uint32_t to, const void* from, int given = 16) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(__cvta_generic_to_global(from)),
               "r"(given)
               : "memory");
}

SPANATTN_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Unless `is_given`, it reads nothing and writes zeros.
SPANATTN_DEVICE void copy_chunk_if(bool is_given, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(int{is_given})
      : "memory");
}

SPANATTN_DEVICE void copy_half_chunk_if(bool is_given, uint32_t to, const void* from) {
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(int{is_given})
               : "memory");
}

SPANATTN_DEVICE uint2 load_half_chunk(uint32_t address) {
  uint2 half;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(half.x), "=r"(half.y) : "r"(address) : "memory");
  return half;
}

SPANATTN_DEVICE uint4 load_shared(uint32_t address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

SPANATTN_DEVICE void store_shared(uint32_t address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

// Each 8 x 8 matrix of 16-bit values is one register of every lane.
SPANATTN_DEVICE uint32_t transposed(uint32_t matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

SPANATTN_DEVICE void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(__cvta_generic_to_global(from)) : "memory");
}

// Until this thread's copies have landed.
SPANATTN_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Until all but its last groups of them have.
SPANATTN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillPending>
SPANATTN_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Unlike __syncthreads(), warps may meet here from different places in the code.
SPANATTN_DEVICE void sync_block() { asm volatile("barrier.sync 1;" ::: "memory"); }

// A barrier at which a thread arrives in one place and waits in another, or not at all. bar.arrive is as fast, but
// racecheck loses track of it.
class SplitBarrier {
 public:
  SPANATTN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(arrivals) : "memory");
  }

  SPANATTN_DEVICE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(shared_address(&state_)) : "memory");
  }

  // By a whole warp, until all have arrived for the time of this number, counted from 0.
  SPANATTN_DEVICE void wait(uint32_t time) const {
    asm volatile("{ .reg .pred p; W: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra W; }" ::"r"(
                     shared_address(&state_)),
                 "r"(time % 2)
                 : "memory");
    __syncwarp();
  }

 private:
  uint64_t state_;
};

}  // namespace spanattn::ptx

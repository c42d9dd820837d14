// The AMX instructions, on the eight tile registers tmm0 to tmm7. Strides are in bytes.
//
// They are assembly because GCC 12's intrinsics hide from the compiler which memory they read.
#pragma once

#include <cstdint>

namespace spanattn::cpu::tmm {

struct alignas(64) Config {
  uint8_t palette;  // 0 while the registers are released
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(Config) == 64);

// In amx_emulation.cpp.
namespace emulated {
void ldtilecfg(const Config& config);
void sttilecfg(Config& config);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* from, int64_t stride);
void tilestored(int tile, void* to, int64_t stride);
void tdpbf16ps(int sums, int left, int right);
}  // namespace emulated

#ifdef SPANATTN_EMULATE_AVX512
#define SPANATTN_TMM(emulation, ...) emulated::emulation
#else
#define SPANATTN_TMM(emulation, ...) asm volatile(__VA_ARGS__)
#endif

[[gnu::always_inline]] inline void configure(const Config& config) {
  SPANATTN_TMM(ldtilecfg(config), "ldtilecfg %0" : : "m"(config));
}

// NOLINTNEXTLINE(misc-const-correctness): the assembly writes to it
[[gnu::always_inline]] inline void read_config(Config& config) {
  SPANATTN_TMM(sttilecfg(config), "sttilecfg %0" : "=m"(config));
}

[[gnu::always_inline]] inline void release() { SPANATTN_TMM(tilerelease(), "tilerelease"); }

template <int kTile>
[[gnu::always_inline]] inline void zero() {
  SPANATTN_TMM(tilezero(kTile), "tilezero %%tmm%c0" : : "n"(kTile));
}

template <int kTile>
[[gnu::always_inline]] inline void load(const void* from, int64_t stride) {
  SPANATTN_TMM(tileloadd(kTile, from, stride), "tileloadd (%1,%2,1), %%tmm%c0" : : "n"(kTile), "r"(from),
               "r"(stride) : "memory");
}

// For what is read once, and should not push the rest out of the first cache.
template <int kTile>
[[gnu::always_inline]] inline void stream(const void* from, int64_t stride) {
  SPANATTN_TMM(tileloadd(kTile, from, stride), "tileloaddt1 (%1,%2,1), %%tmm%c0" : : "n"(kTile), "r"(from),
               "r"(stride) : "memory");
}

template <int kTile>
[[gnu::always_inline]] inline void store(void* to, int64_t stride) {
  SPANATTN_TMM(tilestored(kTile, to, stride), "tilestored %%tmm%c0, (%1,%2,1)" : : "n"(kTile), "r"(to),
               "r"(stride) : "memory");
}

// sums[m][n] += left[m][k] . right[k][n] over k, where each word of the operands is a pair of bfloat16.
template <int kSums, int kLeft, int kRight>
[[gnu::always_inline]] inline void multiply_add() {
  SPANATTN_TMM(tdpbf16ps(kSums, kLeft, kRight), "tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kLeft),
               "n"(kRight));
}

#undef SPANATTN_TMM

}  // namespace spanattn::cpu::tmm

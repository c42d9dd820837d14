// The processor's peak: multiply-adds that touch no memory. time_cpu.py compiles this for one level's instructions.
#include <cstdint>

#ifdef __AMX_BF16__
#include "cpu/simd/amx_product.hpp"
#else
#include "cpu/simd/vector_product.hpp"
#endif

namespace {

namespace level = spanattn::cpu::SPANATTN_LEVEL;

#ifdef __AMX_BF16__
int64_t run(int64_t rounds) {
  namespace tmm = spanattn::cpu::tmm;
  const level::ProductUnit unit;
  uint32_t words[16 * 16];  // zeros would draw less power, and so raise the clock
  for (uint32_t n = 0; n < 16 * 16; ++n) words[n] = 0x3F003F00 | (n * 0x9E3779B9 & 0x80FF80FF);
  tmm::load<4>(words, 64);
  tmm::load<5>(words, 64);
  for (int64_t round = 0; round < rounds; ++round) {
    tmm::multiply_add<0, 4, 5>();
    tmm::multiply_add<1, 4, 5>();
    tmm::multiply_add<2, 4, 5>();
    tmm::multiply_add<3, 4, 5>();
  }
  return rounds * 4 * 2 * 16 * 16 * 32;
}
#else
int64_t run(int64_t rounds) {
  using level::Floats;
  constexpr int kChains = 2 * level::kBlockLines;
  volatile float opaque = 0.9F;
  const Floats factor = Floats{} - 2;  // which keeps the sums finite and normal
  Floats sums[kChains];
  for (Floats& sum : sums) sum = Floats{} + opaque;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = level::multiply_add(sum, factor, sum);
  }
  for (const Floats& sum : sums) opaque = sum[level::kLanes - 1] + sum[0];
  return rounds * kChains * 2 * level::kLanes * level::kPerWord;
}
#endif

}  // namespace

// Returns the operations that OpenMP's threads did.
extern "C" int64_t multiply_add(int64_t rounds) {
  int64_t operations = 0;
#pragma omp parallel reduction(+ : operations)
  operations += run(rounds);
  return operations;
}

// The processor's peak: multiply-adds that touch no memory. time_cpu.py compiles this for one level's instructions.
#include <cstdint>

#ifdef __AMX_BF16__
#include "cpu/simd/amx_product.hpp"
#endif

namespace {

#ifdef __AMX_BF16__
int64_t run(int64_t rounds) {
  namespace tmm = spanattn::cpu::tmm;
  const spanattn::cpu::SPANATTN_LEVEL::ProductUnit unit;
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
using Floats [[gnu::vector_size(4 * SPANATTN_LANES)]] = float;

int64_t run(int64_t rounds) {
  constexpr int kChains = 12;
  volatile float opaque = 0.9F;
  const Floats factor = Floats{} + opaque;
  Floats sums[kChains];
  for (Floats& sum : sums) sum = Floats{} + opaque;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) opaque = sum[SPANATTN_LANES - 1] + sum[0];
  return rounds * kChains * 2 * SPANATTN_LANES;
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

// For tests: the AMX instructions out of AVX2. Where the processor would fault, this aborts.
#include <immintrin.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/simd/amx.hpp"

namespace spanattn::cpu::tmm::emulated {
namespace {

constexpr int kTiles = 8;
constexpr int kMaxRows = 16;
constexpr int kMaxWords = 16;

using Floats [[gnu::vector_size(32)]] = float;
using Words [[gnu::vector_size(32)]] = uint32_t;

// Whatever lies outside a tile's configured shape is zero.
struct Registers {
  Config config;
  Floats tiles[kTiles][kMaxRows][2];
};
thread_local Registers registers;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX fault: %s\n", rule);
  std::abort();
}

struct Shape {
  int rows;
  int words;
};

Shape shape_of(int tile) {
  const Config& config = registers.config;
  require(config.palette == 1, "the thread has no configuration");
  require(tile >= 0 && tile < kTiles && config.rows[tile] > 0, "the tile is not configured");
  require(config.row_bytes[tile] % 4 == 0, "a row is not of whole words");
  return {config.rows[tile], config.row_bytes[tile] / 4};
}

// The even and the odd bfloat16 of each of a tile's words.
struct Unpaired {
  Floats members[2][kMaxRows][2];

  explicit Unpaired(int tile) {
    for (int row = 0; row < kMaxRows; ++row) {
      for (int half = 0; half < 2; ++half) {
        const auto words = __builtin_bit_cast(Words, registers.tiles[tile][row][half]);
        members[0][row][half] = __builtin_bit_cast(Floats, words << 16);
        members[1][row][half] = __builtin_bit_cast(Floats, words & 0xFFFF0000U);
      }
    }
  }
};

// Even and odd members are summed apart, then together, and only then added to the tile.
[[gnu::noinline]] void add_products(int sums, int left, int right, Shape shape, int depth) {
  const Unpaired a(left);
  const Unpaired b(right);
  for (int row = 0; row < shape.rows; ++row) {
    Floats partial[2][2] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 2
      for (int member = 0; member < 2; ++member) {
        const Floats factor = _mm256_set1_ps(reinterpret_cast<const float*>(a.members[member][row])[k]);
        partial[member][0] = _mm256_fmadd_ps(factor, b.members[member][k][0], partial[member][0]);
        partial[member][1] = _mm256_fmadd_ps(factor, b.members[member][k][1], partial[member][1]);
      }
    }
    Floats* result = registers.tiles[sums][row];
    for (int half = 0; half < 2; ++half) result[half] += partial[0][half] + partial[1][half];
    for (int word = shape.words; word < kMaxWords; ++word) reinterpret_cast<float*>(result)[word] = 0;
  }
}

}  // namespace

void ldtilecfg(const Config& config) {
  require(config.palette <= 1, "there is no such palette");
  tilerelease();
  if (config.palette == 0) return;
  for (const uint8_t byte : config.reserved) require(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    require(config.rows[tile] <= (tile < kTiles ? kMaxRows : 0), "a tile has too many rows");
    require(config.row_bytes[tile] <= 4 * kMaxWords, "a tile's rows are too long");
    require((config.rows[tile] == 0) == (config.row_bytes[tile] == 0), "a tile is half configured");
  }
  registers.config = config;
}

void sttilecfg(Config& config) { config = registers.config; }

void tilerelease() { registers = {}; }

void tilezero(int tile) {
  shape_of(tile);
  std::memset(registers.tiles[tile], 0, sizeof(registers.tiles[tile]));
  registers.config.start_row = 0;
}

void tileloadd(int tile, const void* from, int64_t stride) {
  const Shape shape = shape_of(tile);
  for (int row = registers.config.start_row; row < shape.rows; ++row) {
    std::memcpy(registers.tiles[tile][row], static_cast<const char*>(from) + row * stride, sizeof(float) * shape.words);
  }
  registers.config.start_row = 0;
}

void tilestored(int tile, void* to, int64_t stride) {
  const Shape shape = shape_of(tile);
  for (int row = registers.config.start_row; row < shape.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, registers.tiles[tile][row], sizeof(float) * shape.words);
  }
  registers.config.start_row = 0;
}

void tdpbf16ps(int sums, int left, int right) {
  require(sums != left && sums != right && left != right, "a tile is two operands");
  const Shape shape = shape_of(sums);
  const int depth = shape_of(left).words;
  require(shape_of(left).rows == shape.rows && shape_of(right).rows == depth && shape_of(right).words == shape.words,
          "the shapes do not fit");
  // Whatever the thread's modes, it rounds to nearest and takes subnormal operands and results as zero.
  const unsigned modes = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  add_products(sums, left, right, shape, depth);
  _mm_setcsr(modes);
  registers.config.start_row = 0;
}

}  // namespace spanattn::cpu::tmm::emulated

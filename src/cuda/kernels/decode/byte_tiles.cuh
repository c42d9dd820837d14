// A tile of e4m3 keys and values, and a warp's products with 16 of them.
//
// The bytes are widened in registers, to float16, which takes one instruction a pair. A thread reads four neighbouring
// channels where a product expects two pairs, so the queries and the output are held in that order too.
#pragma once

#include "cuda/kernels/decode/stream.cuh"
#include "cuda/ptx/bytes.cuh"

namespace spanattn::sm80 {

template <class T>
struct ByteTiles {
  static constexpr Element kElement = Element::kFloat16;
  // Probabilities are at most 16. Multiplied by this, the small ones stay clear of the subnormals.
  static constexpr float kProbabilityUnit = 2048;

  SPANATTN_DEVICE void load(const cuda::MixedParams& params, const cuda::RowJob& job, cuda::RowTile tile) {
    const Rows rows = T::rows_of(params, job, tile);
    const auto* own_key = rows.template own_vector<uint8_t>(params.k);
    const auto* own_value = rows.template own_vector<uint8_t>(params.v);
    unrolled<Rows::kPasses>([&](int pass) {
      const uint8_t* key = Rows::of_pass(own_key, pass);
      const uint8_t* value = Rows::of_pass(own_value, pass);
      unrolled<Tile::kPanels>([&](int panel) {
        const int byte = 2 * (panel * cuda::kPanelColumns + rows.column());
        const bool is_key = Tile::kPanels == 1 ? byte < T::kHeadSize : 2 * panel < Tile::kPanels;
        const int channel = byte % T::kHeadSize;
        const int given = greater(0, lesser((is_key ? params.k.size : params.v.size) - channel, 16));
        ptx::copy_chunk(rows.address(bytes, pass, panel), (is_key ? key : value) + channel, key == nullptr ? 0 : given);
      });
    });
  }

  // Returns what each row's scores must be multiplied by: bfloat16 rows are scaled into float16's range.
  SPANATTN_DEVICE static cuda::RowValues read_queries(const SwizzledTile<plan::Decoding::kRows, T::kHeadSize>& tile,
                                                      int first_row, cuda::Operand<T::kHeadSize>& to) {
    const int lane = T::lane();
    cuda::RowValues inverse{1, 1};
    unrolled<2>([&](int own) {
      const int row = first_row + lane / 4 + 8 * own;
      uint32_t exponents = 0;
      unrolled<T::kHeadSize / 16>([&](int step) {
        const int chunk = 2 * step + lane % 4 / 2;
        const int byte = chunk / 8 * tile.kPanelBytes + row * tile.kRowBytes + (chunk ^ row) % 8 * 16 + lane % 2 * 8;
        const uint2 four = *reinterpret_cast<const uint2*>(tile.bytes + byte);
        to.steps[step][own] = four.x;
        to.steps[step][own + 2] = four.y;
        exponents = __vmaxu2(exponents, __vmaxu2(four.x & kExponents, four.y & kExponents));
      });
      if constexpr (T::kElement != kElement) {
        const float top = cuda::row_max(float_of(greater(exponents & 0xFFFF0000, exponents << 16)));
        inverse[own] = fminf(fmaxf(top, 0x1p-112F), 0x1p127F) * 0x1p-14F;
        const float factor = float_of((254U << 23) - __float_as_uint(inverse[own]));
        unrolled<T::kHeadSize / 8>([&](int n) {
          uint32_t& pair = to.steps[n / 2][own + n % 2 * 2];
          pair = ptx::pack<kElement>(ptx::unpack<T::kElement>(pair, false) * factor,
                                     ptx::unpack<T::kElement>(pair, true) * factor);
        });
      }
    });
    return inverse;
  }

  SPANATTN_DEVICE void add_scores(Accumulator<16> (&scores)[1], const cuda::Operand<T::kHeadSize> (&q)[1],
                                  int first) const {
    const auto keys = part_of<T>(bytes, first).right_transposed();
    unrolled<kReads>([&](int read) {
      uint32_t words[4];
      keys(words, 0, read);
      unrolled<4>([&](int n) {
        const uint32_t word = words[n % 2 * 2 + n / 2];
        const uint32_t pairs[] = {ptx::widen_e4m3(word, false), ptx::widen_e4m3(word, true)};
        ptx::mma<kElement>(scores[0].values + n % 2 * 4, q[0].steps[2 * read + n / 2], pairs);
      });
    });
  }

  // Of each 16 columns, the first eight sums are the even channels.
  SPANATTN_DEVICE void add_values(Accumulator<T::kValueSize> (&out)[1], const cuda::Operand<16> (&weights)[1],
                                  int first) const {
    const auto values = part_of<T>(bytes, first).right();
    unrolled<kReads>([&](int read) {
      uint32_t words[4];
      values(words, kReads + read, 0);
      unrolled<4>([&](int n) { words[n] = __byte_perm(words[n], 0, 0x3120); });
      unrolled<4>([&](int n) {
        const bool is_odd = n % 2 != 0;
        const uint32_t pairs[] = {ptx::widen_e4m3(words[n & 2], is_odd), ptx::widen_e4m3(words[n | 1], is_odd)};
        ptx::mma<kElement>(out[0].values + 16 * read + 4 * n, weights[0].steps[0], pairs);
      });
    });
  }

  SPANATTN_DEVICE static void store_row(const Accumulator<T::kValueSize>& out, int own, float* to) {
    unrolled<T::kValueSize / 16>([&](int n) {
      const float* even = out.values + 8 * n + 2 * own;
      reinterpret_cast<float4*>(to)[4 * n + T::lane() % 4] = {even[0], even[4], even[1], even[5]};
    });
  }

  // A row is a key and then its value.
  using Tile = SwizzledTile<T::kTileKeys, T::kHeadSize>;
  Tile bytes;

 private:
  using Rows = typename T::Rows;
  static_assert(T::kHeadSize == T::kValueSize);
  static constexpr int kReads = T::kHeadSize / 32;
  static constexpr uint32_t kExponents = 0x7F807F80;
};

}  // namespace spanattn::sm80

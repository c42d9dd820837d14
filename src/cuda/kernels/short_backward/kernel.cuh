// The backward pass of short sequences. A warp sums dK and dV for 16 keys. It also holds the sequence's other keys, so
// the warp of the last keys writes dQ whole, with no float32 sums.
#pragma once

#include "cuda/kernels/short_backward/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/tile/query_stretch.cuh"
#include "cuda/tile/short_sequence.cuh"

namespace spanattn::sm80 {

template <class T>
struct ShortBackwardTiles {
  SwizzledTile<kWarpRows, T::kHeadSize> q;  // and then dQ or dK
  SwizzledTile<kWarpRows, T::kValueSize> dout;
  SwizzledTile<ShortSequence::kKeys, T::kHeadSize> k;
  SwizzledTile<ShortSequence::kKeys, T::kValueSize> v;
};

template <class T>
class ShortBackwardWarp {
 public:
  SPANATTN_DEVICE ShortBackwardWarp(const cuda::BackwardParams& params, ShortBackwardTiles<T>& tiles,
                                    const ShortSequence& sequence, bool has_last_keys)
      : params_(params), tiles_(tiles), sequence_(sequence), has_last_keys_(has_last_keys) {}

  SPANATTN_DEVICE void run() {
    const plan::Region& region = sequence_.region;
    sequence_.load_keys(tiles_.k, params_.k, key_head());
    sequence_.load_keys(tiles_.v, params_.v, key_head());
    const int heads = params_.q.heads / params_.k.heads;
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
#pragma unroll 1
      for (int first = 0; first < region.queries.size(); first += kWarpRows)
        step(key_head() * heads + member, region.queries.slice(first, kWarpRows));
    }
    ptx::await_copies();  // without queries, nothing has waited for K and V

    const int origin = region.keys.end - (has_last_keys_ ? kWarpRows : kKeys);
    const Interval keys = region.keys & Interval{origin, origin + kWarpRows};
    dv_[0].scale_rows({kUnit, kUnit});
    dk_[0].scale_rows({params_.dq.scale, params_.dq.scale});
    sequence_.store<T::kElement>(dk_[0], tiles_.q, params_.dk, key_head(), origin, keys);
    sequence_.store<T::kElement>(dv_[0], tiles_.dout, params_.dv, key_head(), origin, keys);
  }

 private:
  static constexpr int kKeys = ShortSequence::kKeys;
  using Stretch = cuda::QueryStretch<T::kElement>;
  using Scores = Accumulator<kKeys>;
  static constexpr float kUnit = Stretch::kUnit;

  SPANATTN_DEVICE int key_head() const { return own_warp() % params_.k.heads; }

  SPANATTN_DEVICE void step(int head, Interval queries) {
    sequence_.load_queries(tiles_.q, params_.q, head, queries);
    sequence_.load_queries(tiles_.dout, params_.dout, head, queries);
    const cuda::RowStatistics own =
        Stretch(params_.rows, sequence_.batch, head, queries.begin, low_bits(queries.size()))
            .statistics(params_.sources);
    const auto of_own_rows = [](float number) {
      const int row = ptx::lane_afresh() / 4;
      return cuda::RowValues{WarpTeam::broadcast(number, Stretch::lane_of(row)),
                             WarpTeam::broadcast(number, Stretch::lane_of(row + 8))};
    };
    const cuda::RowValues offset = of_own_rows(own.offset);
    const cuda::RowValues delta = of_own_rows(own.delta);
    const cuda::RowValues peak = of_own_rows(own.peak);
    ptx::await_copies();
    __syncwarp();

    Scores weights[1] = {};
    multiply<T::kElement, T::kHeadSize>(weights, whole(tiles_.q).left(), whole(tiles_.k).right_transposed());
    const float scale = params_.scale.sign * params_.scale.base2;
    weights[0].for_each(
        [&](float& score, int row, int) { score = ptx::exp2(fmaf(score - peak[row], scale, -offset[row])); });
    const plan::CellBits visible = sequence_.visible(queries);
    weights[0].hide_all_but(visible, 0);
    __syncwarp();       // both products' operands would not fit the registers
    Scores ds[1] = {};  // dP, then dS
    multiply<T::kElement, T::kValueSize>(ds, whole(tiles_.dout).left(), whole(tiles_.v).right_transposed());
    unrolled<Scores::kCount>(
        [&](int n) { ds[0].values[n] = weights[0].values[n] * fmaf(ds[0].values[n], kUnit, -delta[n / 2 % 2]); });
    ds[0].hide_all_but(visible, 0);

    add_own_keys(dv_, weights[0], tiles_.dout);
    add_own_keys(dk_, ds[0], tiles_.q);
    __syncwarp();
    if (has_last_keys_) write_dq(ds[0], head, queries);
  }

  // sums += left^T right, for the warp's keys. Few keys have large weights, whose rounding would add up over a group's
  // heads, so what it takes away is added too.
  template <int kColumns>
  SPANATTN_DEVICE void add_own_keys(Accumulator<kColumns> (&sums)[1], const Scores& left,
                                    const SwizzledTile<kWarpRows, kColumns>& right) const {
    uint32_t rounded[4];
    uint32_t remainders[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const auto own = [&](int half) {
        return has_last_keys_ ? left.values[8 + 2 * n + half] : left.values[2 * n + half];
      };
      const uint32_t pair = ptx::pack<T::kElement>(own(0), own(1));
      const int quarter = n / 2 + n % 2 * 2;
      rounded[quarter] = ptx::transposed(pair);
      remainders[quarter] = ptx::transposed(ptx::pack<T::kElement>(own(0) - ptx::unpack<T::kElement>(pair, false),
                                                                   own(1) - ptx::unpack<T::kElement>(pair, true)));
    }
    const auto read = whole(right).right();
    unrolled<kColumns / 16>([&](int n) {
      uint32_t columns[4];
      read(columns, n, 0);
      unrolled<2>([&](int half) {
        ptx::mma<T::kElement>(sums[0].values + 8 * n + 4 * half, rounded, columns + 2 * half);
        ptx::mma<T::kElement>(sums[0].values + 8 * n + 4 * half, remainders, columns + 2 * half);
      });
    });
  }

  SPANATTN_DEVICE void write_dq(const Scores& ds, int head, Interval queries) const {
    cuda::Operand<kKeys> rounded[1];
    ds.template round_into<T::kElement>(rounded[0]);
#pragma unroll 1
    for (int first = 0; first < T::kHeadSize; first += cuda::kPanelColumns) {
      Accumulator<cuda::kPanelColumns> dq[1] = {};
      multiply<T::kElement, kKeys>(dq, left_of(rounded), whole(tiles_.k, first).right());
      dq[0].scale_rows({params_.dq.scale, params_.dq.scale});
      whole(tiles_.q, first).template store<T::kElement, cuda::kPanelColumns / 16>(0, dq[0]);
    }
    sequence_.store(tiles_.q, params_.dq.tensor, head, queries.begin, queries);
    if (params_.rows.written != nullptr) cuda::note_written(params_.rows, sequence_.batch, head, queries);
  }

  const cuda::BackwardParams& params_;
  ShortBackwardTiles<T>& tiles_;
  const ShortSequence& sequence_;
  bool has_last_keys_;
  Accumulator<T::kHeadSize> dk_[1] = {};
  Accumulator<T::kValueSize> dv_[1] = {};
};

// The warps of earlier keys come last, so that whole blocks end at once where there are none.
template <class T>
__global__ void __launch_bounds__(cuda::kShortWarps* cuda::kWarpSize, T::kHeadSize > 64 ? 4 : 6)
    short_backward_attention(const __grid_constant__ cuda::BackwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  const plan::Plan& plan = params.schedule.plan;
  const int segments = plan::count_segments(plan);
  const int index = own_warp() / params.k.heads;
  if (index >= 2 * segments) return;
  const bool has_last_keys = index < segments;
  const plan::Sequence transposed = plan::sequence_at(plan, has_last_keys ? index : index - segments);
  if (!transposed.is_short() || (!has_last_keys && transposed.queries.size() <= kWarpRows)) return;

  const ShortSequence sequence{transposed.batch, params.schedule.order.band.within(transposed).transposed()};
  auto& tiles = reinterpret_cast<ShortBackwardTiles<T>*>(memory)[threadIdx.x / cuda::kWarpSize];
  ShortBackwardWarp<T>(params, tiles, sequence, has_last_keys).run();
}

template <spanattn_dtype kDtype, const cuda::ShortConfig& kConfig>
  requires(kConfig.pass == Pass::kShortBackward)
cuda::KernelImage compiled() {
  using Traits = cuda::KernelTraits<kDtype, kConfig>;
  return Traits::template image<ShortBackwardTiles<Traits>[cuda::kShortWarps]>(
      short_backward_attention<Traits>, cuda::launch_as_given<cuda::BackwardParams>);
}

}  // namespace spanattn::sm80

// The backward pass for listed keys. A block has one query of up to 16 heads, and each warp takes 16 of its keys at a
// time.
//
// No two queries need share a key, so dK and dV go straight to float32 sums in memory, and those atomics set the pace.
// That leaves time for a second product with what rounding took from dS.
#pragma once

#include "cuda/kernels/listed_backward/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/gathered_rows.cuh"
#include "cuda/tile/mma_tiles.cuh"
#include "cuda/tile/residual_bytes.cuh"
#include "cuda/tile/softcap.cuh"
#include "plan/list_order.hpp"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const ListedBackwardConfig& kConfig>
struct ListedBackwardTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = ListedBackwardConfig::kTileKeys;
  static constexpr int kThreads = kConfig.row().threads;
  static constexpr int kResidents = kConfig.residents;
  static constexpr float kUnit = cuda::probability_unit(kDtype);
};

template <class T>
struct ListedBackwardShared {
  SwizzledTile<kWarpRows, T::kHeadSize> q;
  SwizzledTile<kWarpRows, T::kValueSize> dout;
  SwizzledTile<T::kTileKeys, T::kHeadSize> k;
  SwizzledTile<T::kTileKeys, T::kValueSize> v;
};

// A warp's scores are transposed: their rows are keys, and their columns heads.
template <class T>
class ListedBackwardWarp {
 public:
  SPANATTN_DEVICE ListedBackwardWarp(const cuda::ListedBackwardParams& params, ListedBackwardShared<T>& shared)
      : params_(params), shared_(shared) {
    const plan::ListPiece own = plan::list_piece_of(static_cast<int>(blockIdx.x), params.decoding, params.q.tokens, 1);
    batch_ = own.row;
    query_ = own.query;
    heads_ = params.decoding.heads_of(own.pack);
    key_head_ = own.pack / params.decoding.packs_per_key_head();
  }

  SPANATTN_DEVICE void run() {
    const Listing& listing = params_.listing;
    const Interval seen = ListingQuery(params_.schedule.plan.batch, params_.decoding.band, batch_, query_).seen;
    if (seen.empty()) return;
    load_rows(shared_.q, params_.q);
    load_rows(shared_.dout, params_.dout);
    const int64_t start = listing.start_of(batch_, query_, key_head_);
#pragma unroll 1
    for (int first = 0; first < listing.length; first += T::kTileKeys) {
      const auto key_at = [&](int row) {
        return first + row < listing.length ? listing.key_at(start, first + row, seen) : Listing::kUnused;
      };
      const int own_key = key_at(Rows::own_row(thread()));
      const int keys[] = {key_at(first_key() + lane() / 4), key_at(first_key() + lane() / 4 + 8)};
      if (__syncthreads_or(own_key != Listing::kUnused ? 1 : 0) == 0) continue;
      const Rows rows{{own_key == Listing::kUnused ? -1 : batch_, own_key}, key_head_, thread()};
      rows.copy(shared_.k, params_.k);
      rows.copy(shared_.v, params_.v);
      ptx::await_copies();
      __syncthreads();
      step(keys);
    }
    ptx::await_copies();
    add_dq();
  }

 private:
  using Rows = cuda::GatheredRows<T::kThreads, T::kTileKeys>;
  using Cells = Accumulator<kWarpRows>;
  using Left = cuda::Operand<kWarpRows>;
  static constexpr int kLineColumns = 128 / sizeof(float);

  template <class Tile>
  SPANATTN_DEVICE void load_rows(Tile& tile, const TokenTensor& tensor) const {
    start_gather<T::kThreads>(tile, tensor, {0, heads_.size()}, thread(),
                              [&](int row) { return tensor.offset(batch_, query_, heads_.begin + row); });
  }

  SPANATTN_DEVICE void step(const int (&keys)[2]) {
    Cells weights[1] = {};
    Cells dscores[1] = {};
    multiply<T::kElement, T::kHeadSize>(weights, part(shared_.k, first_key()).left(),
                                        part(shared_.q).right_transposed());
    multiply<T::kElement, T::kValueSize>(dscores, part(shared_.v, first_key()).left(),
                                         part(shared_.dout).right_transposed());
    unrolled<Cells::kCount>([&](int n) {
      const int head = n / 4 * 8 + 2 * (lane() % 4) + n % 2;
      differentiate(weights[0].values[n], dscores[0].values[n], head, keys[n / 2 % 2] != Listing::kUnused);
    });
    add_to_keys<T::kValueSize>(params_.dv, keys, weights[0], shared_.dout, T::kUnit);
    add_to_keys<T::kHeadSize>(params_.dk, keys, dscores[0], shared_.q, 1);

    Left parts[2];
    split(dscores[0], parts);
    unrolled<2>([&](int n) {
      const uint32_t (&matrix)[4] = parts[n].steps[0];
      const Left by_heads[] = {{{{ptx::transposed(matrix[0]), ptx::transposed(matrix[2]), ptx::transposed(matrix[1]),
                                  ptx::transposed(matrix[3])}}}};
      multiply<T::kElement, kWarpRows>(dq_, left_of(by_heads), part(shared_.k, first_key()).right());
    });
  }

  // From a raw product and dP, to P and dS in the units of cuda::RowStatistics.
  SPANATTN_DEVICE void differentiate(float& weight, float& dscore, int head, bool is_used) const {
    const cuda::QueryRows& rows = params_.rows;
    const cuda::RowStatistics row =
        rows.statistics[rows.index(batch_, heads_.begin + lesser(head, heads_.size() - 1), query_)];
    const cuda::ScoreChanges& changes = params_.changes;
    const auto [score, slope] = !changes.is_needed    ? cuda::CappedScore{weight, 1}
                                : changes.has_low_cap ? cuda::cap_score</*kIsLow=*/true>(changes, weight)
                                                      : cuda::cap_score</*kIsLow=*/false>(changes, weight);
    const bool exists = is_used && head < heads_.size();
    weight = exists ? ptx::exp2(fmaf(score - row.peak, params_.scale.sign * params_.scale.base2, -row.offset)) : 0;
    dscore = exists ? weight * fmaf(dscore, T::kUnit, -row.delta) * slope : 0;
  }

  // Rounded, and what that lost.
  SPANATTN_DEVICE static void split(Cells cells, Left (&parts)[2]) {
    cells.template round_into<T::kElement>(parts[0]);
    unrolled<Cells::kCount>([&](int n) { cells.values[n] -= parts[0].template at<T::kElement>(n); });
    cells.template round_into<T::kElement>(parts[1]);
  }

  // sums[keys] += factor * cells tile. L2 adds whole lines fastest, so the product is transposed: each lane then has
  // four neighbouring columns of a key, and eight lanes have a line.
  template <int kColumns, class Tile>
  SPANATTN_DEVICE void add_to_keys(const TokenTensor& sums, const int (&keys)[2], const Cells& cells, const Tile& tile,
                                   float factor) const {
    Left parts[2];
    split(cells, parts);
    // Unrolled, both halves would share their loads, and the widest head would spill.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int own_column = lane() / 4 * 4;
      const int own_key = half == 0 ? keys[0] : keys[1];
      float* to[2];
      int columns[2];
      unrolled<2>([&](int n) {
        const int key = __shfl_sync(cuda::kAllLanes, own_key, 4 * (2 * (lane() % 4) + n));
        to[n] = static_cast<float*>(sums.data) + sums.offset(batch_, key, key_head_) + own_column;
        columns[n] = key == Listing::kUnused ? 0 : sums.size - own_column;
      });
      unrolled<kColumns / kLineColumns>([&](int line) {
        const int first = line * kLineColumns;
        uint32_t left[2][4];
        load_columns(left, tile, first + own_column);
        float values[2][4] = {};
        unrolled<2>([&](int n) {
          const uint32_t (&matrix)[4] = parts[1 - n].steps[0];
          const uint32_t right[] = {half == 0 ? matrix[0] : matrix[1], half == 0 ? matrix[2] : matrix[3]};
          unrolled<2>([&](int m) { ptx::mma<T::kElement>(values[m], left[m], right); });
        });
        unrolled<2>([&](int n) {
          ptx::add_if(first < columns[n], to[n] + first,
                      float4{values[0][n] * factor, values[0][2 + n] * factor, values[1][n] * factor,
                             values[1][2 + n] * factor});
        });
      });
    }
  }

  // As the lane's two rows in each of two left sides, whose depth is the heads: four columns from `column` on.
  template <class Tile>
  SPANATTN_DEVICE static void load_columns(uint32_t (&left)[2][4], const Tile& tile, int column) {
    unrolled<2>([&](int deep) {
      const int head = 8 * deep + 2 * (lane() % 4);
      const uint2 even = tile.half_chunk(head, column / 4);
      const uint2 odd = tile.half_chunk(head + 1, column / 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        left[0][2 * deep + half] = cuda::halves_of(even.x, odd.x, half == 1);
        left[1][2 * deep + half] = cuda::halves_of(even.y, odd.y, half == 1);
      }
    });
  }

  SPANATTN_DEVICE void add_dq() const {
    unrolled<2>([&](int own) {
      const int head = lane() / 4 + 8 * own;
      unrolled<T::kHeadSize / 16>([&](int step) {
        const float* values = dq_[0].values + 8 * step + 2 * own;
        float* sixteen = params_.rows.template dq_slab<16>(batch_, heads_.begin + head, query_, 16 * step);
        ptx::add_if(head < heads_.size(), sixteen + cuda::position_among_sixteen(2 * (lane() % 4)),
                    float4{values[0], values[1], values[4], values[5]});
      });
    });
  }

  template <class SomeTile>
  SPANATTN_DEVICE static TilePart<SomeTile> part(const SomeTile& tile, int row = 0) {
    return {tile, row, 0, ptx::lane_afresh()};
  }

  // The widest head has no registers for what would be worked out once.
  SPANATTN_DEVICE static int thread() {
    return T::kHeadSize > 128 ? ptx::thread_afresh() : static_cast<int>(threadIdx.x);
  }
  SPANATTN_DEVICE static int lane() { return thread() % cuda::kWarpSize; }
  SPANATTN_DEVICE static int first_key() { return thread() / cuda::kWarpSize * kWarpRows; }

  const cuda::ListedBackwardParams& params_;
  ListedBackwardShared<T>& shared_;
  int batch_, query_, key_head_;
  Interval heads_;
  Accumulator<T::kHeadSize> dq_[1] = {};
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    listed_gradients(const __grid_constant__ cuda::ListedBackwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  ListedBackwardWarp<T>(params, *reinterpret_cast<ListedBackwardShared<T>*>(memory)).run();
}

template <spanattn_dtype kDtype, const ListedBackwardConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = ListedBackwardTraits<kDtype, kConfig>;
  return Traits::template image<ListedBackwardShared<Traits>>(listed_gradients<Traits>,
                                                              cuda::launch_as_given<cuda::ListedBackwardParams>);
}

}  // namespace spanattn::sm80

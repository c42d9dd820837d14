// The forward kernel. A block owns 128 rows, and each warp 16 or 32 of them.
//
// K and V have one buffer each: V loads while the scores are computed, and the next K during the softmax and P V. So a
// step has two barriers, and each says both that one tile has landed and that the other's buffer is free.
#pragma once

#include "cuda/kernels/sm80_forward/config.hpp"
#include "cuda/kernels/traits.cuh"
#include "cuda/pipeline/sm80_jobs.cuh"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/row_output.cuh"
#include "cuda/tile/softmax.cuh"

namespace spanattn::sm80 {

template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
struct ForwardTraits : cuda::KernelTraits<kDtype, kConfig> {
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kResidents = kConfig.residents;
  static constexpr bool kReadsPages = kConfig.reads_pages;
  static constexpr int kThreads = kConfig.row().threads;
};

template <class T>
using ForwardJob = Job<T::kTileKeys, 2 * plan::kTilesPerWord, /*kIsForward=*/true>;

template <class T>
struct ForwardShared {
  SwizzledTile<ForwardConfig::kTileQueries, T::kHeadSize> q;  // and at a job's end, its output
  SwizzledTile<T::kTileKeys, T::kHeadSize> k;
  SwizzledTile<T::kTileKeys, T::kValueSize> v;
  ForwardJob<T> job;
  int64_t k_offset, v_offset;  // of the job's batch row and head
  int key_head;
  uint32_t zero_slot;  // of a paged sequence: what a key's index adds to
  // For want of registers.
  cuda::RowSoftmax<T::kElement> softmax[T::kFragments][T::kFragments > 1 ? T::kThreads : 1];
};

template <class T>
class ForwardWarp {
 public:
  SPANATTN_DEVICE ForwardWarp(const cuda::ForwardParams& params, ForwardShared<T>& shared)
      : params_(params), shared_(shared) {}

  SPANATTN_DEVICE void run() {
    job().init(params_.schedule);
    const auto note = [&](const plan::WorkItem& item) {
      const int key_head = params_.schedule.key_head(item.head);
      shared_.k_offset = params_.k.offset(item.sequence.batch, 0, key_head);
      shared_.v_offset = params_.v.offset(item.sequence.batch, 0, key_head);
      shared_.key_head = key_head;
      if (params_.pages && item.tile_count > 0) shared_.zero_slot = params_.pages.slot_of(item.sequence, 0);
    };
    while (job().take_next(params_.schedule, note)) {
      if (job().item().tile_count == 0) {
        unrolled<T::kFragments>([&](int m) { output(m).store_keyless(); });
        continue;
      }
      attend();
      unrolled<T::kFragments>([&](int m) { finish(m); });
    }
  }

 private:
  using Scores = Accumulator<T::kTileKeys>;
  // Dropout must come after the count, and in float16 blocks that share a multiprocessor would otherwise spill.
  static constexpr bool kCountsEarly = T::kIsGeneral || (T::kElement == Element::kFloat16 && T::kResidents > 1);
  using Tile = typename ForwardJob<T>::Tile;

  SPANATTN_DEVICE void attend() {
    load_queries();
    load(shared_.k, job().tile(0), params_.k, shared_.k_offset);
    unrolled<T::kFragments>([&](int m) {
      softmax(m).start();
      out_[m] = {};
    });
#pragma unroll 1
    for (int n = 0; n < job().item().tile_count; ++n) {
      if (!T::kIsGeneral && has_rows()) {
        if (T::kReadsPages && params_.pages) {
          n = take_plain_steps</*kIsPaged=*/true>(n);
        } else if ((params_.k.size | params_.v.size) % 8 == 0) {
          n = take_plain_steps</*kIsPaged=*/false>(n);
        }
      }
      step(n);
    }
  }

  SPANATTN_DEVICE bool has_rows() const { return first_query(0) < job().item().region.queries.size(); }

  SPANATTN_DEVICE void load_queries() {
    const plan::WorkItem& item = job().item();
    if (packed().count == 1) return start_load<T::kThreads>(shared_.q, job().own_rows(params_.q, item.head), thread());
    // Rows that do not exist repeat the last.
    start_gather<T::kThreads>(shared_.q, params_.q, {0, ForwardConfig::kTileQueries}, thread(), [&](int row) {
      const int query = item.region.queries.begin + lesser(packed().query_at(row), item.region.queries.size() - 1);
      return params_.q.offset(item.sequence.batch, query, item.head + packed().head_at(row));
    });
  }

  // Returns the first step that is not plain. Nothing is decided between a barrier and the products, and without pages
  // the loads' addresses are worked out among them.
  template <bool kIsPaged>
  SPANATTN_DEVICE int take_plain_steps(int n) {
    const auto load_full = [&](auto& to, int first_key, const TokenTensor& tensor, const int64_t& head_offset) {
      if constexpr (kIsPaged) return load_pages(to, {first_key}, tensor);
      start_full_load<T::kThreads, /*kMayBeNarrow=*/true>(to, {tensor, head_offset, first_key}, thread());
    };
#pragma unroll 1
    for (bool goes_on = is_plain(n); goes_on; ++n) {
      await_tile();
      load_full(shared_.v, job().tile(n).first_key, params_.v, shared_.v_offset);
      Scores scores[T::kFragments] = {};
      multiply_keys(scores);
      await_tile();
      load_full(shared_.k, job().tile(n + 1).first_key, params_.k, shared_.k_offset);
      follow(scores);
      goes_on = is_plain(n + 1);
      add_values(n, scores);
    }
    return n;
  }

  // The tile needs no mask, a full one follows it, and this warp has none to list.
  SPANATTN_DEVICE bool is_plain(int n) const {
    const bool both_are_simple = (job().tile(n).tests | job().tile(n + 1).empty_columns) == 0;
    return (n + 1 < job().item().tile_count) & both_are_simple & !job().has_to_look_ahead(n);
  }

  SPANATTN_DEVICE void step(int n) {
    await_tile();
    const Tile tile = job().tile(n);
    load(shared_.v, tile, params_.v, shared_.v_offset);
    job().look_ahead(n);

    plan::CellBits visible[T::kFragments];
    unrolled<T::kFragments>([&](int m) { visible[m] = plan::CellBits::all(); });
    const bool is_masked = tile.tests != 0;
    uint32_t sees = !is_masked && has_rows() ? 1 : 0;
#pragma unroll 1
    for (int m = 0; m < (is_masked ? T::kFragments : 0); ++m) {
      const plan::CellBits cells = visible_cells(params_.schedule, job().item(), job().visit(tile), first_query(m));
      unrolled<T::kFragments>([&](int own) { visible[own] = own == m ? cells : visible[own]; });
      sees |= cells.rows[0] | cells.rows[1];
    }
    if (!WarpTeam::any(sees != 0)) return pass_to_values(n);

    Scores scores[T::kFragments] = {};
    multiply_keys(scores);
    pass_to_values(n);
    unrolled<T::kFragments>([&](int m) {
      if constexpr (T::kIsGeneral) options(n, m).change(scores[m], [](int, const auto&) {});
      if (job().tile(n).tests != 0) scores[m].hide_all_but(visible[m]);
    });
    follow(scores);
    add_values(n, scores);
  }

  SPANATTN_DEVICE void multiply_keys(Scores (&scores)[T::kFragments]) const {
    multiply<T::kElement, T::kHeadSize>(scores, part(shared_.q, first_row(0)).left(),
                                        part(shared_.k).right_transposed());
  }

  // One vote for all fragments, since each would wait for the one before and for its anchors in shared memory.
  SPANATTN_DEVICE void follow(Scores (&scores)[T::kFragments]) {
    bool has_to_follow = false;
    unrolled<T::kFragments>([&](int m) { has_to_follow |= softmax(m).has_to_follow(scores[m], params_.scale); });
    if (__builtin_expect(WarpTeam::any(has_to_follow), 0)) {
      unrolled<T::kFragments>([&](int m) {
        const cuda::Rescale rescale = softmax(m).follow(scores[m], params_.scale);
        if (rescale.is_needed) out_[m].scale_rows(rescale.factor);
      });
    }
  }

  // With no branch before the products, the exponentials run among them.
  SPANATTN_DEVICE void add_values(int n, Scores (&scores)[T::kFragments]) {
    cuda::Operand<T::kTileKeys> probabilities[T::kFragments];
    const auto count_rounding = [&] {
      if (params_.has(cuda::kWeightExcess))
        unrolled<T::kFragments>([&](int m) { softmax(m).add_rounded(probabilities[m]); });
    };
    unrolled<T::kFragments>([&](int m) {
      softmax(m).add(softmax(m).exponentiate(scores[m], params_.scale));
      scores[m].template round_into<T::kElement>(probabilities[m]);
    });
    if constexpr (kCountsEarly) count_rounding();
    if (T::kIsGeneral && params_.changes.options.dropout.threshold != 0) {
      unrolled<T::kFragments>(
          [&](int m) { probabilities[m].clear_all_but(options(n, m).template kept</*kByKeys=*/false>()); });
    }
    multiply<T::kElement, T::kTileKeys>(out_, left_of(probabilities), part(shared_.v).right());
    if constexpr (!kCountsEarly) count_rounding();
  }

  SPANATTN_DEVICE static void await_tile() {
    ptx::await_copies();
    ptx::sync_block();
  }

  SPANATTN_DEVICE void pass_to_values(int n) {
    await_tile();
    if (n + 1 < job().item().tile_count) load(shared_.k, job().tile(n + 1), params_.k, shared_.k_offset);
  }

  template <class SomeTile>
  SPANATTN_DEVICE void load(SomeTile& to, Tile tile, const TokenTensor& tensor, const int64_t& head_offset) const {
    if (T::kReadsPages && params_.pages) return load_pages(to, tile, tensor);
    start_load<T::kThreads>(to, job().rows_of(tile, tensor, head_offset), thread());
  }

  template <class SomeTile>
  SPANATTN_DEVICE void load_pages(SomeTile& to, Tile tile, const TokenTensor& tensor) const {
    const PagedRows from{params_.pages, job().item().sequence.index, shared_.key_head,
                         shared_.zero_slot + tile.first_key - tile.empty_columns};
    const Interval rows{tile.empty_columns + keys_before_band(job().item().region, tile.first_key), T::kTileKeys};
    start_load<T::kThreads>(to, tensor, from, from.look_up<T::kThreads>(rows, thread()), rows, thread());
  }

  SPANATTN_DEVICE void finish(int m) {
    cuda::RowTotals totals = softmax(m).totals();
    if constexpr (T::kIsGeneral) totals.add_options(params_.changes.options, job().item(), own_head(m), params_.scale);
    out_[m].scale_rows(totals.inverse_sum);
    const auto rows = output(m);
    if (rows.is_piece()) return rows.store_piece(out_[m], totals);
    if (params_.out.dtype == SPANATTN_FLOAT32) return rows.store_wide(out_[m], totals);
    rows.store_lse(totals);
    rows.template store_residuals<T::kElement>(out_[m]);
    part(shared_.q, first_row(m)).template store<T::kElement, T::kValueSize / 16>(0, out_[m]);
    __syncwarp();
    const TileRows to{params_.out,
                      params_.out.offset(job().item().sequence.batch, 0, rows.head()),
                      rows.queries().begin - first_row(m),
                      {first_row(m), first_row(m) + rows.queries().size()}};
    store_rows<cuda::kWarpSize>(shared_.q, to, ptx::lane_afresh());
  }

  SPANATTN_DEVICE cuda::FragmentOptions<T::kTileKeys> options(int n, int m) const {
    return {params_.changes, job().item(), job().tile(n).place(), first_query(m), own_head(m)};
  }

  SPANATTN_DEVICE cuda::RowOutput<T::kValueSize, (T::kValueSize > 192)> output(int m) const {
    return {params_, job().item(), first_row(m)};
  }

  template <class SomeTile>
  SPANATTN_DEVICE TilePart<SomeTile> part(const SomeTile& tile, int row = 0) const {
    return {tile, row, 0, ptx::lane_afresh()};
  }

  SPANATTN_DEVICE ForwardJob<T>& job() const { return shared_.job; }
  SPANATTN_DEVICE cuda::RowSoftmax<T::kElement>& softmax(int m) {
    if constexpr (T::kFragments > 1) return shared_.softmax[m][thread()];
    return softmax_;
  }
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh(); }
  SPANATTN_DEVICE static int first_row(int m) { return (thread() / cuda::kWarpSize * T::kFragments + m) * kWarpRows; }
  SPANATTN_DEVICE const plan::PackedHeads& packed() const { return params_.schedule.packed; }
  SPANATTN_DEVICE int first_query(int m) const { return packed().query_at(first_row(m)); }
  SPANATTN_DEVICE int own_head(int m) const { return packed().head_at(first_row(m)); }

  const cuda::ForwardParams& params_;
  ForwardShared<T>& shared_;
  Accumulator<T::kValueSize> out_[T::kFragments];
  cuda::RowSoftmax<T::kElement> softmax_;  // of a lone fragment
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    forward_attention(const __grid_constant__ cuda::ForwardParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  ForwardWarp<T>(params, *reinterpret_cast<ForwardShared<T>*>(memory)).run();
}

template <spanattn_dtype kDtype, const ForwardConfig& kConfig>
cuda::KernelImage compiled() {
  using Traits = ForwardTraits<kDtype, kConfig>;
  return Traits::template image<ForwardShared<Traits>>(forward_attention<Traits>,
                                                       cuda::launch_as_given<cuda::ForwardParams>);
}

}  // namespace spanattn::sm80

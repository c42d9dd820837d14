// A block takes 32 queries of one head at a time, and its warps take turns at their keys. Scores are transposed, as in
// the backward kernels, whose plan and options these are. The softmax is its own, so it needs no saved statistics.
#include "cuda/exact_deltas.hpp"

#include <algorithm>
#include <optional>

#include "core/exact_deltas.hpp"
#include "cuda/common/fragment_options.cuh"
#include "cuda/common/tickets.cuh"
#include "cuda/launch.hpp"
#include "cuda/sm80/tiles.cuh"

namespace spanattn::cuda {
namespace {

using plan::Interval;
using sm80::unrolled;

constexpr int kQueries = ExactDeltas::kLeastQueries;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

struct DeltaParams : BackwardParams {
  ExactDeltas exact;
  TokenTensor dlse;
  int tiles_abreast;  // blocks that share a sequence and head
};

// A query's sums of P and of P dP over some keys, relative to their highest score.
struct Sums {
  float peak = -FLT_MAX;
  float weight = 0;
  float product = 0;

  SPANATTN_DEVICE void add(Sums other, Scale scale) {
    const float top = fmaxf(peak, other.peak);
    const float own = ptx::exp2((peak - top) * scale.base2);
    const float theirs = ptx::exp2((other.peak - top) * scale.base2);
    *this = {top, weight * own + other.weight * theirs, product * own + other.product * theirs};
  }

  SPANATTN_DEVICE Sums of_lane(int distance) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    return {fetch(peak), fetch(weight), fetch(product)};
  }
};

template <int kSize>
struct DeltaShared {
  SwizzledTile<kQueries, kSize> q, dout;
  SwizzledTile<kWarpRows, kSize> k[kWarps], v[kWarps];
  Sums sums[kWarps][kQueries];
  plan::WorkItem whole;  // a sequence and head with all its keys; here for want of registers
  int key_head;
};

template <Element kElement, int kSize>
class QueryTile {
 public:
  SPANATTN_DEVICE QueryTile(const DeltaParams& params, DeltaShared<kSize>& shared, Interval queries)
      : params_(params), shared_(shared), whole_(shared.whole), queries_(queries) {}

  SPANATTN_DEVICE void run() {
    const bool is_whole = whole_.region.keys.end - queries_.begin >= kQueries;
    load<kThreads>(shared_.q, params_.q, whole_.head, queries_.end - kQueries, own_columns(), is_whole);
    load<kThreads>(shared_.dout, params_.dout, whole_.head, queries_.end - kQueries, own_columns(), is_whole);
    // Turns count from the sequence's first key, so that a query's sums have one order.
    const plan::KeyTiles grid{whole_.region.queries, kWarpRows};
    const Interval touched = grid.touching(whole_.region.transposed().touched_keys(queries_));
    int fragment = touched.begin + ((warp() - touched.begin) & (kWarps - 1));
    if (fragment < touched.end) load_keys(grid.keys_of(fragment));
    ptx::await_copies();
    __syncthreads();
#pragma unroll 1
    for (; fragment < touched.end; fragment += kWarps) {
      ptx::await_copies();
      __syncwarp();
      Accumulator<kQueries> scores = product(shared_.k[warp()], shared_.q);
      Accumulator<kQueries> slopes = product(shared_.v[warp()], shared_.dout);
      __syncwarp();
      if (fragment + kWarps < touched.end) load_keys(grid.keys_of(fragment + kWarps));
      weigh(grid.keys_of(fragment), scores, slopes);
    }
    finish();
  }

 private:
  // `is_whole` keeps start_load() from testing `rows`, which ptxas miscompiles here; see tests/cpp/check-sass.sh.
  template <int kTeam, int kRows>
  SPANATTN_DEVICE void load(SwizzledTile<kRows, kSize>& tile, const TokenTensor& tensor, int head, int origin,
                            Interval rows, bool is_whole) const {
    const sm80::TileRows from{tensor, tensor.offset(whole_.sequence.batch, 0, head), origin, {0, kRows}};
    if (is_whole) return sm80::start_load<kTeam>(tile, from, thread() % kTeam);
    sm80::start_gather<kTeam>(tile, tensor, rows, thread() % kTeam,
                              [&](int row) { return from.head_offset + (origin + row) * tensor.token_stride; });
  }

  SPANATTN_DEVICE void load_keys(Interval keys) const {
    const bool is_whole = whole_.region.queries.end - keys.begin >= kWarpRows;
    load<kWarpSize>(shared_.k[warp()], params_.k, shared_.key_head, keys.begin, {0, keys.size()}, is_whole);
    load<kWarpSize>(shared_.v[warp()], params_.v, shared_.key_head, keys.begin, {0, keys.size()}, is_whole);
  }

  SPANATTN_DEVICE void weigh(Interval keys, Accumulator<kQueries>& scores, Accumulator<kQueries>& slopes) {
    constexpr uint32_t kTests = plan::TileVisit::kTestBand | plan::TileVisit::kTestPattern;
    plan::WorkItem item = whole_;
    item.region.queries = keys;
    const plan::TileVisit visit =
        plan::visit_of(item, keys, kQueries, queries_.begin, kTests, plan::spans_near(params_.schedule.plan, keys));
    const plan::CellBits visible = visible_cells(params_.schedule, item, visit, 0);
    const FragmentOptions<kQueries> options(params_.changes, item, visit, 0);
    options.change(scores, [](int, const auto&) {});
    if (options.drops()) slopes.hide_all_but(options.kept</*kByKeys=*/true>(), 0);
    scores.for_each([&](float& score, int, int) { score *= params_.scale.sign; });
    scores.hide_all_but(visible);
    slopes.hide_all_but(visible, 0);
    unrolled<Accumulator<kQueries>::kCount>(
        [&](int n) { sums_[n / 4 * 2 + n % 2].add({scores.values[n], 1, slopes.values[n]}, params_.scale); });
  }

  // As the backward kernels sum it, so that delta cancels a lone key's dP exactly.
  template <class Left, class Right>
  SPANATTN_DEVICE static Accumulator<kQueries> product(const Left& keys, const Right& queries) {
    Accumulator<kQueries> result[1] = {};
    sm80::multiply<kElement, kSize>(result, sm80::TilePart<Left>{keys, 0, 0, ptx::lane_afresh()}.left(),
                                    sm80::TilePart<Right>{queries, 0, 0, ptx::lane_afresh()}.right_transposed());
    return result[0];
  }

  SPANATTN_DEVICE void finish() {
    const int lane = ptx::lane_afresh();
    unrolled<kQueries / 4>([&](int bit) {
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        sums_[bit].add(sums_[bit].of_lane(distance), params_.scale);
      if (lane < 4) shared_.sums[warp()][2 * lane + column_of(bit)] = sums_[bit];
    });
    __syncthreads();
    if (own_columns().contains({thread(), thread() + 1})) {
      Sums sums;
      for (const auto& of_warp : shared_.sums) sums.add(of_warp[thread()], params_.scale);
      if (sums.weight != 0) write(queries_.end - kQueries + thread(), sums);
    }
    __syncthreads();
  }

  SPANATTN_DEVICE void write(int query, Sums sums) const {
    const int batch = whole_.sequence.batch;
    const int head = whole_.head;
    const ScoreOptions& options = params_.changes.options;
    for (int n = 0; n < options.sinks.rows; ++n)
      sums.weight += expf(fmaf(-sums.peak, params_.scale.natural, options.sinks.at(n, head)));
    float delta = sums.product / sums.weight * options.dropout.factor;
    const TokenTensor& dlse = params_.dlse;
    if (dlse.data != nullptr) delta -= static_cast<const float*>(dlse.data)[dlse.offset(batch, query, head)];
    params_.rows.statistics[params_.rows.index(batch, head, query)].delta = kUnit * delta;
  }

  // A short tile fills the last.
  SPANATTN_DEVICE Interval own_columns() const { return {kQueries - queries_.size(), kQueries}; }
  SPANATTN_DEVICE static int thread() { return ptx::thread_afresh(); }
  SPANATTN_DEVICE static int warp() { return thread() / kWarpSize; }

  static constexpr float kUnit = probability_unit(kElement == Element::kFloat16 ? SPANATTN_FLOAT16 : SPANATTN_BFLOAT16);

  const DeltaParams& params_;
  DeltaShared<kSize>& shared_;
  const plan::WorkItem& whole_;
  Interval queries_;
  Sums sums_[kQueries / 4];  // of the thread's columns
};

SPANATTN_HD int count_sequences(const plan::Batch& batch) {
  return batch.is_packed ? batch.packed_sequences : batch.rows;
}

template <Element kElement, int kSize>
__global__ void __launch_bounds__(kThreads, kSize > 128 ? 2 : 4)
    find_deltas(const __grid_constant__ DeltaParams params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<DeltaShared<kSize>*>(memory);
  const plan::Plan& plan = params.schedule.plan;
  const int heads = params.q.heads;
  const int64_t count = int64_t{count_sequences(plan.batch)} * heads;
  const int first_tile = static_cast<int>(blockIdx.x) % params.tiles_abreast;
#pragma unroll 1
  for (int64_t n = blockIdx.x / params.tiles_abreast; n < count; n += gridDim.x / params.tiles_abreast) {
    const auto index = static_cast<int>(n / heads);
    plan::WorkItem whole{.sequence = plan.batch.is_uniform() ? plan.batch.uniform_sequence(index)
                                                             : plan.unsorted_sequences[index + plan.batch.is_packed],
                         .head = static_cast<int>(n % heads)};
    whole.region = params.schedule.order.band.within(whole.sequence);
    if (!params.exact.serves(whole.region, heads)) continue;
    if (threadIdx.x == 0) {
      shared.whole = whole;
      shared.key_head = whole.head / (heads / params.k.heads);
    }
    __syncthreads();
    const plan::KeyTiles tiles{whole.region.keys, kQueries};
#pragma unroll 1
    for (int tile = first_tile; tile < tiles.count(); tile += params.tiles_abreast)
      QueryTile<kElement, kSize>(params, shared, tiles.keys_of(tile)).run();
  }
}

template <int kSize>
KernelImage kernel_for(int dtype) {
  const auto function =
      dtype == SPANATTN_FLOAT16 ? find_deltas<Element::kFloat16, kSize> : find_deltas<Element::kBfloat16, kSize>;
  return {.function = reinterpret_cast<const void*>(function),
          .shared_bytes = sizeof(DeltaShared<kSize>),
          .threads = kThreads};
}

// With deterministic=True a sequence's treatment may depend on nothing else. Otherwise a large call has rows enough.
std::optional<ExactDeltas> choose_sequences(const Problem& problem) {
  constexpr int64_t kSmallCall = 1 << 23;  // its cells, which take about as long as the host does
  const plan::Batch& batch = problem.geometry.batch;
  plan::Region whole = problem.geometry.band.within(batch.uniform_sequence(0));
  const int heads = problem.q.heads;
  if (problem.is_deterministic)
    return !batch.is_uniform() || ExactDeltas{}.serves(whole, heads) ? std::optional(ExactDeltas{}) : std::nullopt;
  whole.queries.end /= batch.sequences_a_row();  // the keys of a mean sequence
  const ExactDeltas shared{kSmallCall / batch.rows};
  return shared.serves(whole, heads) ? std::optional(shared) : std::nullopt;
}

}  // namespace

void write_exact_deltas(const Problem& problem, const plan::Plan& plan, const BackwardParams& params) {
  constexpr int kMostBlocks = 4096;
  const int64_t count = int64_t{count_sequences(plan.batch)} * problem.q.heads;
  if (!ExactDeltas::can_serve(problem) || count == 0 || problem.q.tokens == 0) return;
  const std::optional exact = choose_sequences(problem);
  if (!exact) return;
  const int groups = clamp_to(count, 1, kMostBlocks);
  DeltaParams own{params, *exact, problem.dlse, std::min(kMostBlocks / groups, ceil_div(problem.q.tokens, kQueries))};
  own.changes = ScoreChanges(problem);
  own.scale = own.changes.scale_after(problem.scale);
  own.schedule = {.order = {.band = problem.geometry.band}, .plan = plan, .pattern = problem.geometry.pattern};
  const int size = std::max(problem.q.size, problem.v.size);
  const auto kernel_of = size > 128 ? kernel_for<256> : size > 64 ? kernel_for<128> : kernel_for<64>;
  launch_kernel(kernel_of(problem.q.dtype), groups * own.tiles_abreast, &own, problem);
}

}  // namespace spanattn::cuda

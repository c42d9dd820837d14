// The planner's functions as kernels. Grids come from shapes, so the host never learns what the mask holds.
#include "cuda/support/planner.hpp"

#include <cub/block/block_scan.cuh>

#include <algorithm>
#include <bit>

#include "cuda/host/runtime.hpp"
#include "cuda/tile/teams.cuh"
#include "plan/documents.hpp"
#include "plan/strips.hpp"

namespace spanattn::cuda {
namespace {

using plan::Plan;

constexpr int kTeamThreads = 512;  // of the kernels that are one block
constexpr int kGridThreads = 128;  // of the others

struct BlockTeam {
  SPANATTN_DEVICE static int member() { return static_cast<int>(threadIdx.x); }
  SPANATTN_DEVICE static int size() { return kTeamThreads; }
  SPANATTN_DEVICE static void sync() { __syncthreads(); }

  SPANATTN_DEVICE static int inclusive_max(int value, int& carry) {
    using Scan = cub::BlockScan<int, kTeamThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    Scan(storage).InclusiveScan(max(value, carry), value, [](int a, int b) { return max(a, b); }, carry);
    sync();
    return value;
  }

  SPANATTN_DEVICE static uint64_t exclusive_sum(uint64_t value, uint64_t& carry) {
    using Scan = cub::BlockScan<uint64_t, kTeamThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    uint64_t total = 0;
    Scan(storage).ExclusiveSum(value, value, total);
    sync();
    carry += total;
    return carry - total + value;
  }
};

SPANATTN_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * kGridThreads + threadIdx.x; }

__global__ void make_segments(const __grid_constant__ Plan plan) {
  BlockTeam team;
  plan::make_segments(plan, team);
}

__global__ void __launch_bounds__(kTeamThreads)
    find_documents(const __grid_constant__ Plan plan, const __grid_constant__ plan::Leaf leaf) {
  BlockTeam team;
  plan::find_documents(plan, leaf, static_cast<int>(blockIdx.x), blockIdx.y == 1, team);
}

__global__ void take_spans(const __grid_constant__ Plan plan, plan::SpanSource source, int first_id) {
  WarpTeam team;
  plan::take_span(plan, source, first_id, grid_thread(), team);
}

__global__ void tally_columns(const __grid_constant__ Plan plan) {
  WarpTeam team;
  plan::tally_columns(plan, grid_thread(), team);
}

__global__ void count_spans(const __grid_constant__ Plan plan, int parts) {
  const int64_t id = grid_thread() / parts;
  if (id < plan.span_count)
    plan::count_span(plan, plan::BinGrid::of(plan), static_cast<int>(id),
                     {static_cast<int>(threadIdx.x % parts), parts});
}

__global__ void scan_bins(const __grid_constant__ Plan plan) {
  BlockTeam team;
  plan::scan_bins(plan, team);
}

__global__ void bin_spans(const __grid_constant__ Plan plan, int parts) {
  const int64_t id = grid_thread() / parts;
  if (id < plan.span_count)
    plan::bin_span(plan, plan::BinGrid::of(plan), static_cast<int>(id), {static_cast<int>(threadIdx.x % parts), parts});
}

// A warp a square. Its lanes lie along the axis that is the closer in memory, and each reads a line across them.
__global__ void pack_dense(CellTensor mask, plan::DenseBits bits, bool lanes_are_keys, int* masks_add) {
  const int64_t index = grid_thread() / kWarpSize;
  if (index >= bits.square_count()) return;
  const int lane = WarpTeam::member();
  const plan::DenseSquare square = plan::DenseSquare::at(bits, index, lanes_are_keys);
  const plan::DenseLine line = square.read(mask, bits, lane, !lanes_are_keys);
  const uint32_t state = WarpTeam::or_all(line.state());
  uint32_t row = line.shown;
  if (lanes_are_keys && WarpTeam::any(row != 0) && WarpTeam::any(row != ~0U)) {
    for (int bit = 0; bit < kWarpSize; ++bit) {
      const uint32_t cells = WarpTeam::ballot((line.shown >> bit & 1) != 0);
      if (bit == lane) row = cells;
    }
  }
  if (const int query = square.row * kWarpSize + lane; query < bits.queries)
    bits.word(square.plane, query, square.word) = row;
  const bool adds = WarpTeam::any(line.adds);
  if (lane != 0) return;
  bits.square(square.plane, square.row, square.word) = static_cast<uint8_t>(state);
  if (adds && *masks_add == 0) *masks_add = 1;
}

__global__ void plan_rows(const __grid_constant__ Plan plan, plan::Band band,
                          const __grid_constant__ plan::Pattern pattern) {
  WarpTeam team;
  const int64_t row = grid_thread() / kWarpSize;
  if (row < plan.pattern_heads * plan.pattern_rows) plan::plan_row(plan, band, pattern, row, team);
}

__global__ void plan_groups(const __grid_constant__ Plan plan, plan::Band band,
                            const __grid_constant__ plan::Pattern pattern) {
  WarpTeam team;
  const int64_t row = grid_thread() / kWarpSize;
  if (row < plan.pattern_heads * plan.pattern_rows) plan::plan_group(plan, band, pattern, row, team);
}

__global__ void take_strips(const __grid_constant__ Plan plan, plan::Band band) {
  WarpTeam team;
  const int64_t row = grid_thread() / kWarpSize;
  if (row < plan.pattern_heads * plan.pattern_rows) plan::take_strips(plan, band, row, team);
}

__global__ void order_rows(const __grid_constant__ Plan plan) {
  WarpTeam team;
  const int64_t row = grid_thread() / kWarpSize;
  if (row < plan.pattern_heads * plan.pattern_rows) plan::order_row(plan, row, team);
}

}  // namespace

void plan_on_device(const Problem& problem, const Plan& plan) {
  const DeviceScope scope(problem.device.index);
  const plan::Geometry& geometry = problem.geometry;
  auto* stream = static_cast<cudaStream_t>(problem.stream);
  const auto blocks_for = [](int64_t threads) {
    return static_cast<unsigned>(ceil_div<int64_t>(threads, kGridThreads));
  };

  if (!plan.batch.is_uniform()) make_segments<<<1, kTeamThreads, 0, stream>>>(plan);

  if (plan.bin_count > 0) clear(plan.span_tally, 1, stream);
  int first_id = 0;
  for (const plan::SpanSource& source : geometry.span_sources) {
    if (source.count == 0) continue;
    take_spans<<<blocks_for(source.count), kGridThreads, 0, stream>>>(plan, source, first_id);
    first_id += source.count;
  }
  if (plan.bin_count > 0) {
    // Few spans may be tall ones, and get a warp each; millions are blocks, and get a thread.
    const int parts = clamp_to(std::bit_floor((1U << 21) / plan.span_count), 1, kWarpSize);
    const unsigned blocks = blocks_for(int64_t{plan.span_count} * parts);
    tally_columns<<<blocks_for(plan.span_count), kGridThreads, 0, stream>>>(plan);
    clear(plan.bin_ends, plan.bin_count, stream);
    count_spans<<<blocks, kGridThreads, 0, stream>>>(plan, parts);
    scan_bins<<<1, kTeamThreads, 0, stream>>>(plan);
    bin_spans<<<blocks, kGridThreads, 0, stream>>>(plan, parts);
  }

  if (plan.masks_add != nullptr) clear(plan.masks_add, 1, stream);
  for (size_t n = 0; n < geometry.dense_masks.size(); ++n) {
    const CellTensor& mask = geometry.dense_masks[n];
    const int64_t squares = plan.dense[n].square_count();
    if (squares == 0) continue;
    pack_dense<<<blocks_for(squares * kWarpSize), kGridThreads, 0, stream>>>(
        mask, plan.dense[n], std::abs(mask.key_stride) <= std::abs(mask.query_stride), plan.masks_add);
  }

  for (const plan::Leaf& leaf : geometry.pattern.leaves) {
    if (leaf.kind == plan::Leaf::Kind::kDocuments && plan.document_rows > 0)
      find_documents<<<dim3(plan.document_rows, 2), kTeamThreads, 0, stream>>>(plan, leaf);
  }

  if (const int64_t rows = plan.pattern_heads * plan.pattern_rows; rows > 0) {
    const unsigned blocks = blocks_for(rows * kWarpSize);
    if (!plan.always_shares_strips())
      plan_rows<<<blocks, kGridThreads, 0, stream>>>(plan, geometry.band, geometry.pattern);
    if (plan.may_share_strips()) {
      plan_groups<<<blocks, kGridThreads, 0, stream>>>(plan, geometry.band, geometry.pattern);
      take_strips<<<blocks, kGridThreads, 0, stream>>>(plan, geometry.band);
    }
    order_rows<<<blocks, kGridThreads, 0, stream>>>(plan);
  }
  check(cudaGetLastError(), "launching the planner");
}

}  // namespace spanattn::cuda

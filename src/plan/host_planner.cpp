#include "plan/host_planner.hpp"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "plan/documents.hpp"
#include "plan/strips.hpp"

namespace spanattn::plan {
namespace {

// Returns whether the mask shows a cell that is not zero.
bool pack_dense(const CellTensor& mask, const DenseBits& bits) {
  bool adds = false;
  for (int64_t index = 0; index < bits.square_count(); ++index) {
    const DenseSquare square = DenseSquare::at(bits, index, true);
    uint8_t state = 0;
    for (int line = 0; line < std::min(kSquareSide, bits.queries - square.row * kSquareSide); ++line) {
      const DenseLine cells = square.read(mask, bits, line, true);
      bits.word(square.plane, square.row * kSquareSide + line, square.word) = cells.shown;
      state |= cells.state();
      adds = adds || cells.adds;
    }
    bits.square(square.plane, square.row, square.word) = state;
  }
  return adds;
}

void list_spans(const Geometry& geometry, const Plan& plan) {
  SoloTeam team;
  if (plan.bin_count > 0) {
    if (plan.list_capacity / 2 < static_cast<uint32_t>(plan.span_count))
      throw std::length_error("too many spans to plan");
    *plan.span_tally = {};
  }
  int first_id = 0;
  for (const SpanSource& source : geometry.span_sources) {
    for (int n = 0; n < source.count; ++n) take_span(plan, source, first_id, n, team);
    first_id += source.count;
  }
  if (plan.bin_count == 0) return;
  for (int id = 0; id < plan.span_count; ++id) tally_columns(plan, id, team);
  const BinGrid grid = BinGrid::of(plan);
  std::fill_n(plan.bin_ends, plan.bin_count, 0);
  for (int id = 0; id < plan.span_count; ++id) count_span(plan, grid, id, {});
  scan_bins(plan, team);
  for (int id = 0; id < plan.span_count; ++id) bin_span(plan, grid, id, {});
}

}  // namespace

void plan_on_host(const Geometry& geometry, const Plan& plan) {
  SoloTeam team;
  if (!plan.batch.is_uniform()) make_segments(plan, team);

  list_spans(geometry, plan);

  if (plan.masks_add != nullptr) *plan.masks_add = 0;
  for (size_t n = 0; n < geometry.dense_masks.size(); ++n) {
    if (pack_dense(geometry.dense_masks[n], plan.dense[n])) *plan.masks_add = 1;
  }

  for (const Leaf& leaf : geometry.pattern.leaves) {
    for (int n = 0; leaf.kind == Leaf::Kind::kDocuments && n < 2 * plan.document_rows; ++n)
      find_documents(plan, leaf, n / 2, n % 2 == 1, team);
  }

  const int64_t rows = plan.pattern_heads * plan.pattern_rows;
  if (!plan.always_shares_strips()) {
    for (int64_t row = 0; row < rows; ++row) plan_row(plan, geometry.band, geometry.pattern, row, team);
  }
  if (plan.may_share_strips()) {
    for (int64_t row = 0; row < rows; ++row) plan_group(plan, geometry.band, geometry.pattern, row, team);
    for (int64_t row = 0; row < rows; ++row) take_strips(plan, geometry.band, row, team);
  }
  for (int64_t row = 0; row < rows; ++row) order_row(plan, row, team);
}

void for_each_item(const Geometry& geometry, TileShape tile, const std::function<void(const WorkItem&, int)>& visit) {
  std::vector<Span> memory(ceil_div(Plan(geometry, tile, nullptr).bytes, sizeof(Span)));  // Span is the most aligned
  const Plan plan(geometry, tile, memory.data());
  plan_on_host(geometry, plan);

  const WorkOrder order{.band = geometry.band, .heads = std::max(plan.pattern_heads, 1)};
  const int heads_alike = geometry.heads / order.heads;
  for (int ticket = 0; ticket < order.count_tickets(plan); ++ticket) visit(order.item(plan, ticket), heads_alike);
}

TileCounts count_tiles(const Geometry& geometry, TileShape tile) {
  TileCounts counts;
  for_each_item(geometry, tile, [&](const WorkItem& item, int heads_alike) {
    for_each_tile(item, item.region.queries, tile.keys,
                  [&](const TileVisit& visit) { (visit.tests == 0 ? counts.full : counts.partial) += heads_alike; });
  });
  return counts;
}

}  // namespace spanattn::plan

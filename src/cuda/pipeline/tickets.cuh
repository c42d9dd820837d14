// A persistent kernel's reading of its schedule.
#pragma once

#include "cuda/pipeline/schedule.hpp"
#include "cuda/tile/teams.cuh"
#include "plan/cells.hpp"

namespace spanattn::cuda {

SPANATTN_DEVICE int count_tickets(const Schedule& schedule) {
  const bool stands_aside =
      schedule.runs != Runs::kAlways && (*schedule.plan.masks_add != 0) != (schedule.runs == Runs::kIfMasksAdd);
  return stands_aside ? 0 : schedule.order.count_tickets(schedule.plan);
}

SPANATTN_DEVICE int next_ticket(const Schedule& schedule, int ticket) {
  return schedule.dealt_tickets + (schedule.taken_tickets == nullptr ? ticket : atomicAdd(schedule.taken_tickets, 1));
}

// A kernel that stands aside has no tickets, and must leave the counter to the other.
SPANATTN_DEVICE int first_ticket(const Schedule& schedule, int tickets, int cluster_blocks = 1) {
  return schedule.dealt_tickets == 0 && tickets > 0 ? next_ticket(schedule, 0)
                                                    : static_cast<int>(blockIdx.x) / cluster_blocks;
}

// For a whole warp, whose rows start `first_row` into the item.
SPANATTN_DEVICE plan::CellBits pattern_cells(const Schedule& schedule, const plan::WorkItem& item,
                                             const plan::TileVisit& visit, int first_row) {
  WarpTeam warp;
  if (schedule.pattern.empty() || !warp.any((visit.tests & plan::TileVisit::kTestPattern) != 0))
    return plan::CellBits::all();
  return plan::PatternCells(item, visit, first_row, ptx::lane_afresh()).visible(schedule.plan, schedule.pattern, warp);
}

// The same with the band too, for a visit that was made for all the item's rows. Rows past their end see nothing.
SPANATTN_DEVICE plan::CellBits visible_cells(const Schedule& schedule, const plan::WorkItem& item,
                                             const plan::TileVisit& visit, int first_row) {
  const int lane = ptx::lane_afresh();
  return pattern_cells(schedule, item, visit, first_row) & plan::band_cells(visit, first_row, lane) &
         plan::CellBits::of_rows({0, item.region.queries.size() - first_row}, lane);
}

}  // namespace spanattn::cuda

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

// `dealt` tickets went to the clusters without their asking.
SPANATTN_DEVICE int next_ticket(const Schedule& schedule, int ticket, int dealt) {
  return dealt + (schedule.taken_tickets == nullptr ? ticket : atomicAdd(schedule.taken_tickets, 1));
}

// These two are for kernels without clusters. Where jobs wait for earlier tickets, none may be kept for a block that
// has yet to start.
SPANATTN_DEVICE int dealt_tickets(const Schedule& schedule) {
  return schedule.order.keeps_order ? 0 : static_cast<int>(gridDim.x);
}

SPANATTN_DEVICE int first_ticket(const Schedule& schedule, int tickets) {
  return schedule.order.keeps_order && tickets > 0 ? next_ticket(schedule, 0, 0) : static_cast<int>(blockIdx.x);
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

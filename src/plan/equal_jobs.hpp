// A short way from a ticket to its work item, where every job of a forward pass visits the same tiles.
#pragma once

#include "plan/divisor.hpp"
#include "plan/work.hpp"

namespace spanattn::plan {

class EqualJobs {
 public:
  EqualJobs() = default;
  // The batch must be uniform, with at least one ticket, and have neither a band nor a pattern. The order's groups
  // of heads must be equal.
  EqualJobs(const WorkOrder& order, const Plan& plan)
      : first_(order.item(plan, 0)),
        tile_queries_(plan.tile.queries),
        heads_per_ticket_(order.heads_per_ticket),
        tickets_a_tile_(order.count_cached_heads(plan.batch.keys)),
        tiles_(ceil_div(plan.batch.queries, plan.tile.queries)),
        groups_(order.heads / tickets_a_tile_.value()) {}

  SPANATTN_HD explicit operator bool() const { return tile_queries_ > 0; }

  // The same as WorkOrder::item().
  [[nodiscard]] SPANATTN_HD WorkItem item(int ticket) const {
    const int tiles_before = tickets_a_tile_.divide(ticket);
    const int groups_before = tiles_.divide(tiles_before);
    const int batch = groups_.divide(groups_before);
    const int group = groups_before - batch * groups_.value();

    WorkItem item = first_;
    item.sequence.batch = item.sequence.index = batch;
    item.head = (ticket + (group - tiles_before) * tickets_a_tile_.value()) * heads_per_ticket_;
    item.ordinal = tiles_before - groups_before * tiles_.value();
    item.row = batch * tiles_.value() + item.ordinal;
    item.region.queries = item.sequence.queries.slice(item.ordinal * tile_queries_, tile_queries_);
    return item;
  }

 private:
  WorkItem first_;
  int tile_queries_ = 0;
  int heads_per_ticket_ = 1;
  Divisor tickets_a_tile_;  // of one group of heads
  Divisor tiles_;
  Divisor groups_;  // of a batch row
};

}  // namespace spanattn::plan

// Reading a plan: ticket -> work item -> key tiles. A batch that needs no plan goes through the same functions.
#pragma once

#include "plan/segments.hpp"
#include "plan/words.hpp"

namespace spanattn::plan {

// One query tile of one head.
struct WorkItem {
  Sequence sequence;
  int head = 0;
  int ordinal = 0;  // how many of this sequence and head's items have earlier tickets
  int row = 0;      // the ordinal, counted on from the rows of the segments before
  Region region;    // the tile's queries, the sequence's keys, and the band
  Interval tiles;   // the key tiles that the band touches
  int tile_count = 0;
  int strip_count = 0;
  int result = -1;                // its place among the PieceResults, if it is only a piece of a row; see LastWave
  const Strip* strips = nullptr;  // null without a pattern
};

// Tickets count through segments; within one, through groups of heads whose keys fit the cache together; within a
// group, through query tiles from longest to shortest.
struct WorkOrder {
  static constexpr int kLockstepTiles = 16;

  Band band;
  int heads = 1;  // counted in tickets, as is the next
  int heads_per_key_head = 1;
  int heads_per_ticket = 1;    // backward, a key head's query heads or a leg's; forward, those packed into a tile
  int cached_keys = 0;         // summed over a group's key heads
  int least_last_tickets = 0;  // of a segment's last group, whose short items must fill the last wave
  bool keeps_order = false;    // query tiles go from last to first, whatever their lengths
  // Under a causal mask a ticket's heads are of another length in each block, so blocks would drift apart and share
  // nothing in the cache. Instead the heads take turns at each tile. So many tickets start together and sweep from the
  // last tile down; as they end one by one, the next sweep up from their first, which keeps those in step too.
  int sweeping_tickets = 0;
  bool sequences_are_waves = false;  // each has about that many tickets, and so sweeps in one direction

  // Backward, a ticket that sweeps is one job, and any other is one for each of its heads.
  [[nodiscard]] SPANATTN_HD int heads_per_job() const { return sweeping_tickets > 0 ? heads_per_ticket : 1; }
  [[nodiscard]] SPANATTN_HD int jobs_per_ticket() const { return sweeping_tickets > 0 ? 1 : heads_per_ticket; }

  [[nodiscard]] SPANATTN_HD int count_tickets(const Plan& plan) const { return count_rows(plan) * heads; }

  // Counted in tickets. They are at least those of one key head.
  [[nodiscard]] SPANATTN_HD int count_cached_heads(int keys) const {
    return greater(lesser(cached_keys / greater(keys, 1), heads / heads_per_key_head), 1) * heads_per_key_head;
  }

  [[nodiscard]] SPANATTN_HD WorkItem item(const Plan& plan, int ticket, int member = 0) const {
    const Segment segment = segment_of(plan, ticket / heads);
    const Sequence& sequence = segment.sequence;
    const int query_tiles = ceil_div(sequence.queries.size(), plan.tile.queries);
    const int cached_heads = count_cached_heads(sequence.keys.size());
    const int last_heads = lesser(greater(cached_heads, ceil_div(least_last_tickets, query_tiles)), heads);
    const int group_heads = sweeping_tickets > 0 ? last_heads : cached_heads;

    // Counted from the end, so that the last group is a whole one.
    const int from_end = (segment.first_row + query_tiles) * heads - 1 - ticket;
    const int before_last = from_end - last_heads * query_tiles;
    const int heads_after = before_last < 0 ? 0 : last_heads + before_last / (group_heads * query_tiles) * group_heads;
    const int in_group = from_end - heads_after * query_tiles;
    const int width = before_last < 0 ? last_heads : lesser(group_heads, heads - heads_after);
    const int shorter_tiles = in_group / width;

    const int first_head = (heads - 1 - heads_after - in_group % width) * heads_per_ticket;
    const int ordinal = query_tiles - 1 - shorter_tiles;
    WorkItem item{
        .sequence = sequence, .head = first_head + member, .ordinal = ordinal, .row = segment.first_row + ordinal};
    item.region = band.within(sequence);
    const int64_t first_row = plan.row_index(segment, item.head);
    int query_tile = shorter_tiles;
    if (!keeps_order && plan.pattern_heads > 0) {
      query_tile = plan.row_order[plan.row_index(segment, first_head) + ordinal];
    } else if (!keeps_order && item.region.upper >= sequence.keys.end - 1 - sequence.queries.begin) {
      query_tile = ordinal;  // open to the right: no later tile is longer
    }
    item.region.queries = sequence.queries.slice(query_tile * plan.tile.queries, plan.tile.queries);
    item.tiles = KeyTiles{sequence.keys, plan.tile.keys}.touching(item.region.touched_keys(item.region.queries));
    item.tile_count = item.tiles.size();
    if (plan.pattern_heads > 0) {
      const Row row = plan.rows[first_row + query_tile];
      item.tile_count = row.tile_count;
      item.strip_count = row.strip_count;
      item.strips = plan.strips + row.first_strip;
    }
    return item;
  }

  // Such a sequence's tickets for one key head are so few that they can start together, and all sweep down.
  [[nodiscard]] SPANATTN_HD bool is_in_lockstep(const Sequence& sequence, TileShape tile) const {
    return sweeping_tickets > 0 && sequence.queries.size() <= kLockstepTiles * tile.queries;
  }

  // The order within this ticket's segment. In lockstep that is one key head at a time, until the last waves.
  [[nodiscard]] SPANATTN_HD WorkOrder around(const Plan& plan, int ticket) const {
    if (sweeping_tickets == 0) return *this;
    const Segment segment = segment_of(plan, ticket / heads);
    if (!is_in_lockstep(segment.sequence, plan.tile)) return *this;
    const int end_row = segment.first_row + ceil_div(segment.sequence.queries.size(), plan.tile.queries);
    WorkOrder order = *this;
    order.cached_keys = order.sweeping_tickets = 0;
    order.least_last_tickets = greater(least_last_tickets - (count_tickets(plan) - end_row * heads), 0);
    return order;
  }

  // 1 if the item's heads take turns at rising tiles, -1 at falling ones, otherwise 0.
  [[nodiscard]] SPANATTN_HD int sweep_of(const WorkItem& item, TileShape tile) const {
    if (sweeping_tickets == 0) return 0;
    if (is_in_lockstep(item.sequence, tile)) return -1;
    const int width = lesser(ceil_div(least_last_tickets, ceil_div(item.sequence.queries.size(), tile.queries)), heads);
    const int wave = sequences_are_waves ? item.sequence.index : item.ordinal * width / sweeping_tickets;
    return wave % 2 == 0 ? -1 : 1;
  }
};

// A key tile, and what must be tested in it. A sequence's short last tile fills the last columns: that is the side on
// which TMA can clip at a token other than the tensor's last.
struct alignas(16) TileVisit {
  static constexpr uint32_t kTestBand = 1;  // also set where the sequence ends inside the tile
  static constexpr uint32_t kTestPattern = 2;
  static constexpr int kFar = 1 << 20;  // outside any tile

  uint32_t tests = 0;
  uint32_t next_is_open = 0;  // whether another tile follows and needs no tests
  // The band in small numbers, counted from the tile's corner: lower <= column - row <= upper.
  int lower = -kFar;
  int upper = kFar;
  Interval columns;   // those that hold keys
  int first_key = 0;  // in the first of them
  SpanList spans;
};

// In what follows, `rows` are those of an item's queries that the caller owns.

// The whole tiles that the band does not cut.
SPANATTN_HD Interval open_tiles(const WorkItem& item, Interval rows, int tile_keys) {
  const KeyTiles grid{item.region.keys, tile_keys};
  return grid.inside(item.region.full_keys(rows)) & Interval{0, grid.keys.size() / tile_keys};
}

// An item without a pattern has one strip, over `tiles`.
SPANATTN_HD Strip strip_of(const WorkItem& item, int index, Interval tiles) {
  return item.strips == nullptr ? Strip{words_of(tiles), ~0U, 0, {}} : item.strips[index];
}

// From a word's tiles that are not open, and those that its strip calls partial.
SPANATTN_HD uint32_t tests_of(uint32_t cut, uint32_t partial, int bit) {
  return (cut >> bit & 1) * TileVisit::kTestBand | (partial >> bit & 1) * TileVisit::kTestPattern;
}

SPANATTN_HD TileVisit visit_of(const WorkItem& item, Interval rows, int tile_keys, int first_key, uint32_t tests,
                               SpanList spans) {
  TileVisit tile{.tests = tests, .columns = {0, tile_keys}, .first_key = first_key, .spans = spans};
  if ((tests & TileVisit::kTestBand) != 0) {
    tile.columns.begin = tile_keys - lesser(tile_keys, item.region.keys.end - first_key);
    const int64_t corner = int64_t{rows.begin} - first_key + tile.columns.begin;
    tile.lower = clamp_to(corner + item.region.lower, -TileVisit::kFar, TileVisit::kFar);
    tile.upper = clamp_to(corner + item.region.upper, -TileVisit::kFar, TileVisit::kFar);
  }
  return tile;
}

// Visits those of an item's key tiles that lie in `tiles`, in rising order.
template <class Visit>
SPANATTN_HD void for_each_tile_in(const WorkItem& item, Interval tiles, Interval rows, int tile_keys,
                                  const Visit& visit) {
  const Interval open = open_tiles(item, rows, tile_keys);
  const int strip_count = item.strips == nullptr ? 1 : item.strip_count;
  for (int s = 0; s < strip_count; ++s) {
    const Strip strip = strip_of(item, s, tiles);
    for (int word = strip.words.begin; word < strip.words.end; ++word) {
      const uint32_t cut = ~bits_in_word(open, word);
      for (uint32_t bits = strip.visit & bits_in_word(tiles, word); bits != 0; bits &= bits - 1) {
        const int bit = lowest_bit(bits);
        const int first_key = item.region.keys.begin + (word * kTilesPerWord + bit) * tile_keys;
        visit(visit_of(item, rows, tile_keys, first_key, tests_of(cut, strip.partial, bit), strip.spans));
      }
    }
  }
}

// Visits all the item's tile_count key tiles, and sets next_is_open. The tiles at the band's
// left edge come last: a kernel starts a row more cheaply on a tile that hides nothing.
template <class Visit>
SPANATTN_HD void for_each_tile(const WorkItem& item, Interval rows, int tile_keys, const Visit& visit) {
  const KeyTiles grid{item.region.keys, tile_keys};
  // From all the item's rows, since the blocks that share it must agree.
  const Interval shared = grid.inside(item.region.full_keys(item.region.queries));
  const int start = shared.overlaps(item.tiles) ? greater(shared.begin, item.tiles.begin) : item.tiles.begin;
  TileVisit held{.first_key = -1};  // until the next is known
  Interval tiles{start, item.tiles.end};
  while (!tiles.empty()) {
    for_each_tile_in(item, tiles, rows, tile_keys, [&](const TileVisit& next) {
      held.next_is_open = next.tests == 0 ? 1 : 0;
      if (held.first_key >= 0) visit(held);
      held = next;
    });
    tiles = tiles.end == start ? Interval{} : Interval{item.tiles.begin, start};
  }
  if (held.first_key >= 0) visit(held);
}

}  // namespace spanattn::plan

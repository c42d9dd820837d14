// Cutting rows of key tiles into pieces for several blocks, whose results are then merged.
#pragma once

#include "plan/work.hpp"

namespace spanattn::plan {

// Some queries whose keys were cut, and where among the PieceResults their pieces lie.
struct Split {
  int batch = 0;
  Interval queries;
  Interval heads;
  int count = 0;  // of the pieces; a lone one writes the final result itself
  int first_result = 0;
  int second_result = 0;  // the rest follow it

  [[nodiscard]] SPANATTN_HD int result(int piece) const {
    return piece == 0 ? first_result : second_result + piece - 1;
  }
};

// Where the last wave of tickets would leave half the clusters idle, each of them becomes several. A piece's result has
// its ticket's place in that wave.
struct LastWave {
  static constexpr int kLeastPieceTiles = 4;

  int clusters = 1;
  int results = 0;  // at most as many
  int most_pieces = 1;

  struct Cut {
    int whole_tickets;
    int pieces;   // for each of the others
    int tickets;  // after cutting
  };

  [[nodiscard]] SPANATTN_HD Cut cut(int tickets) const {
    const int left = most_pieces > 1 ? tickets % clusters : 0;
    const int pieces = left == 0 ? 1 : greater(lesser(results / left, most_pieces), 1);
    return {tickets - left, pieces, tickets + left * (pieces - 1)};
  }

  [[nodiscard]] SPANATTN_HD static WorkItem item(const WorkOrder& order, const Plan& plan, Cut cut, int ticket,
                                                 int member = 0) {
    WorkItem item = order.item(plan, uncut(cut, ticket), member);
    narrow(item, cut, ticket);
    return item;
  }

  // The ticket that this one was cut from.
  [[nodiscard]] SPANATTN_HD static int uncut(Cut cut, int ticket) {
    if (ticket >= cut.whole_tickets) ticket = cut.whole_tickets + (ticket - cut.whole_tickets) / cut.pieces;
    return ticket;
  }

  // From that ticket's item to this one's. Pieces that a short item has no use for get no queries.
  SPANATTN_HD static void narrow(WorkItem& item, Cut cut, int ticket) {
    const int result = ticket - cut.whole_tickets;
    if (result < 0) return;
    const int piece = result % cut.pieces;
    const int count = count_pieces(item, cut);
    if (piece >= count) {
      item.region.queries.end = item.region.queries.begin;
      item.tiles = {};
      item.tile_count = 0;
    } else if (count > 1) {
      const int share = item.tiles.size() / count;
      const int longer = item.tiles.size() % count;
      item.tiles = item.tiles.slice(piece * share + lesser(piece, longer), share + (piece < longer ? 1 : 0));
      item.tile_count = count_tiles(item);
      item.result = result;
    }
  }

  // Of the n-th ticket that was cut.
  [[nodiscard]] SPANATTN_HD static Split split(const WorkOrder& order, const Plan& plan, Cut cut, int n) {
    if (cut.pieces == 1 || n * cut.pieces >= cut.tickets - cut.whole_tickets) return {};
    const WorkItem item = order.item(plan, cut.whole_tickets + n);
    return {item.sequence.batch,     item.region.queries, {item.head, item.head + order.heads_per_ticket},
            count_pieces(item, cut), n * cut.pieces,      n * cut.pieces + 1};
  }

 private:
  SPANATTN_HD static int count_pieces(const WorkItem& item, Cut cut) {
    return greater(lesser(item.tile_count / kLeastPieceTiles, cut.pieces), 1);
  }

  SPANATTN_HD static int count_tiles(const WorkItem& item) {
    if (item.strips == nullptr) return item.tiles.size();
    int count = 0;
    SPANATTN_NO_UNROLL
    for (int s = 0; s < item.strip_count; ++s) {
      const Strip strip = item.strips[s];
      SPANATTN_NO_UNROLL
      for (int word = strip.words.begin; word < strip.words.end; ++word)
        count += count_bits(strip.visit & bits_in_word(item.tiles, word));
    }
    return count;
  }
};

}  // namespace spanattn::plan

// The order of the GPU's jobs for listed keys, in both passes.
#pragma once

#include "plan/decoding.hpp"

namespace spanattn::plan {

// A piece of one query's list, for one pack of heads.
struct ListPiece {
  int row;
  int query;
  int piece;
  int pack;
};

// All of a row's queries take one key head before the next, so that L2 need hold only that head's keys and their sums.
SPANATTN_HD ListPiece list_piece_of(int ticket, const Decoding& decoding, int queries, int pieces) {
  const int packs = decoding.packs_per_key_head();
  const int key_heads = decoding.heads / decoding.heads_per_key_head;
  const int list = ticket / packs / pieces;
  const int flat_head = list / queries;
  return {.row = flat_head / key_heads,
          .query = list % queries,
          .piece = ticket / packs % pieces,
          .pack = flat_head % key_heads * packs + ticket % packs};
}

}  // namespace spanattn::plan

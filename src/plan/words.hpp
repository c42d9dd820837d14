// Tiles as the bits of words.
#pragma once

#include "plan/plan.hpp"

namespace spanattn::plan {

// The bits that `tiles` has in a word.
SPANATTN_HD uint32_t bits_in_word(Interval tiles, int word) {
  const int first = word * kTilesPerWord;
  const auto below = [&](int tile) { return low_bits(greater(0, lesser(tile - first, kTilesPerWord))); };
  return below(tiles.end) & ~below(tiles.begin);
}

SPANATTN_HD Interval words_of(Interval tiles) {
  return tiles.empty() ? Interval{} : Interval{tiles.begin / kTilesPerWord, ceil_div(tiles.end, kTilesPerWord)};
}

}  // namespace spanattn::plan

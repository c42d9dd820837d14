// Fetching the next tile into the cache while this one is multiplied.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/line.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

// A head's tokens lie too far apart for the processor to foresee, and fetching them all at once stalls it just as long.
class Lookahead {
 public:
  Lookahead(const TokenTensor& first, const TokenTensor& second) : first_(first), second_(second) {}

  // Spreads the tokens of the tile that follows over about so many steps.
  void aim(int batch, int head, const Tile& tile, int steps) {
    batch_ = batch;
    head_ = head;
    tokens_ = tile.next_columns;
    places_ = tile.next_places;
    steps_ = greater(steps, 1);
    rate_ = 2 * tokens_.size();
    credit_ = 0;
    is_second_ = false;
  }

  SPANATTN_INLINE void step() {
    for (credit_ += rate_; credit_ >= steps_ && !tokens_.empty(); credit_ -= steps_, is_second_ = !is_second_) {
      const Pages::Place place = places_ == nullptr ? Pages::Place{batch_, tokens_.begin} : *places_;
      Line::of(is_second_ ? second_ : first_, place.page, place.token, head_).prefetch();
      if (!is_second_) continue;
      ++tokens_.begin;
      if (places_ != nullptr) ++places_;
    }
  }

 private:
  const TokenTensor& first_;
  const TokenTensor& second_;
  int batch_ = 0;
  int head_ = 0;
  plan::Interval tokens_;
  const Pages::Place* places_ = nullptr;
  int steps_ = 1;
  int rate_ = 0;
  int credit_ = 0;
  bool is_second_ = false;
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

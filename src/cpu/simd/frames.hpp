// Rectangles that cover what a backward job's keys see of a tile of queries. Each is one product of dq, which so skips
// most hidden cells.
#pragma once

#include "cpu/simd/operands.hpp"

namespace spanattn::cpu::SPANATTN_LEVEL {

struct Frame {
  plan::Interval queries;  // counted from the tile's first
  plan::Interval panels;
};

class Frames {
 public:
  void cover(const plan::Interval (&reaches)[kPanels]) {
    count_ = 0;
    for (int first = 0; first < kTileColumns; first += kQueries) {
      Frame frame;
      for (int panel = 0; panel < kPanels; ++panel) {
        const plan::Interval seen = reaches[panel] & plan::Interval{first, first + kQueries};
        if (!seen.empty()) frame = {frame.queries | seen, frame.panels | plan::Interval{panel, panel + 1}};
      }
      if (frame.queries.empty()) continue;
      if (extends_last(frame)) {
        frames_[count_ - 1].queries.end = frame.queries.end;
      } else {
        frames_[count_++] = frame;
      }
    }
  }

  [[nodiscard]] const Frame* begin() const { return frames_; }
  [[nodiscard]] const Frame* end() const { return frames_ + count_; }

 private:
  static constexpr int kQueries = 32;  // a block of AMX's product

  [[nodiscard]] bool extends_last(const Frame& frame) const {
    if (count_ == 0) return false;
    const Frame& last = frames_[count_ - 1];
    return last.queries.end == frame.queries.begin && last.panels.begin == frame.panels.begin &&
           last.panels.end == frame.panels.end;
  }

  Frame frames_[kTileColumns / kQueries];
  int count_ = 0;
};

}  // namespace spanattn::cpu::SPANATTN_LEVEL

#include "plan/radial.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "plan/region.hpp"

namespace spanattn::plan {
namespace {

// A key is well seen by a block if this many of its queries, over a third, see it.
constexpr int kWellSeen = Video::kBlock / 3 + 1;

// How far a token sees to each side of its own place in a frame `distance` away. Negative if it sees none of it.
int radial_reach(int frame, int distance) {
  const int64_t length = int64_t{1} << std::bit_width<unsigned>(frame);
  const int64_t falloff = int64_t{1} << std::bit_width<unsigned>(distance);
  if (length < falloff * Video::kBlock && distance % (falloff * Video::kBlock / length) != 0) return -1;
  if (distance < 2) return frame >> distance;
  return clamp_to(length / (5 * falloff), Video::kBlock, INT32_MAX);
}

// Both count from the start of their own frames.
bool is_mostly_well_seen(Interval queries, Interval keys, int reach) {
  if (keys.begin - queries.end >= reach || queries.begin - keys.end >= reach) return false;
  if (keys.end - queries.begin <= reach && queries.end - keys.begin <= reach) return queries.size() >= kWellSeen;
  int seen = 0;
  int well_seen = 0;
  for (int key = keys.begin; key < keys.end; ++key) {
    const int readers = std::min(queries.end, key + reach + 1) - std::max(queries.begin, key - reach);
    seen += readers > 0 ? 1 : 0;
    well_seen += readers >= kWellSeen ? 1 : 0;
  }
  return 5 * well_seen > 3 * seen;
}

// Calls `visit(block, its tokens in the frame)`. A frame gets as many blocks as it would fill if it began one.
template <class Visit>
void for_each_block_of(int number, int frame, const Visit& visit) {
  const int start = number * frame;
  for (int n = 0; n < ceil_div(frame, Video::kBlock); ++n) {
    const int begin = n * Video::kBlock - start % Video::kBlock;
    visit(start / Video::kBlock + n, Interval{begin, begin + Video::kBlock}.clipped(frame));
  }
}

}  // namespace

void radial(Video video, uint8_t* keep) {
  const int64_t blocks = video.blocks();
  const auto frame = static_cast<int>(video.tokens / video.frames);
  const int frames = frame < kWellSeen ? 0 : static_cast<int>(video.frames);
  std::fill_n(keep, blocks * blocks, 0);
  for (int own = 0; own < frames; ++own) {
    for (int other = 0; other < frames; ++other) {
      const int reach = other == 0 ? frame : radial_reach(frame, std::abs(own - other));
      if (reach < 0) continue;
      for_each_block_of(own, frame, [&](int row, Interval queries) {
        for_each_block_of(other, frame, [&](int column, Interval keys) {
          if (is_mostly_well_seen(queries, keys, reach)) keep[row * blocks + column] = 1;
        });
      });
    }
  }
  const int64_t whole_blocks = video.tokens / Video::kBlock;
  for (int64_t row = 0; row < blocks; ++row) {
    // The rounding can leave a row at a frame's edge with nothing, not even itself.
    const int64_t first = row < whole_blocks && keep[row * blocks + row] != 0 ? whole_blocks : 0;
    std::fill(keep + row * blocks + first, keep + (row + 1) * blocks, 1);
  }
}

}  // namespace spanattn::plan

#include "plan/neighborhood.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "plan/host_device.hpp"

namespace spanattn::plan {

void original_neighborhood(Video video, uint8_t* keep) {
  const int64_t blocks = video.blocks();
  const auto frame = ceil_div<int64_t>(video.tokens / video.frames, Video::kBlock);

  std::vector<bool> keeps_gap(blocks);
  for (int64_t n = 1; n < video.frames && (n - 1) * frame < blocks; ++n) {
    const double width = static_cast<double>(frame) / (n == 1 ? 2 : 8);
    for (int64_t gap = (n - 1) * frame; gap < std::min(blocks, (n + 1) * frame); ++gap) {
      const auto offset = static_cast<double>(gap - n * frame);
      if (-width < offset && offset <= width) keeps_gap[gap] = true;
    }
  }
  for (int64_t i = 0; i < blocks; ++i) {
    for (int64_t j = 0; j < blocks; ++j) {
      keep[i * blocks + j] = j <= frame || i / frame == j / frame || keeps_gap[std::abs(i - j)] ? 1 : 0;
    }
  }
}

// The rule compares in float32, so every product is rounded where LightX2V's tensors round it.
void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, uint8_t* keep) {
  const int64_t blocks = video.blocks();
  const double frame = static_cast<double>(video.tokens) / static_cast<double>(video.frames) / Video::kBlock;
  const auto frame32 = static_cast<float>(frame);

  for (int64_t i = 0; i < blocks; ++i) {
    for (int64_t j = 0; j < blocks; ++j) keep[i * blocks + j] = static_cast<float>(j) <= frame32 ? 1 : 0;
  }
  for (int64_t x = 0; x < blocks; ++x) {
    // A float32 floor division: the floor of the exact quotient, which a rounded quotient can miss.
    const auto own_frame = static_cast<float>(std::floor(static_cast<double>(x) / frame32));
    for (int64_t m = 0; m < video.frames; ++m) {
      const float first = (own_frame + static_cast<float>(m)) * frame32;
      const float last = (own_frame + static_cast<float>(m + 1)) * frame32;
      const auto distance = static_cast<float>(static_cast<double>(m) * frame);
      const auto width =
          static_cast<float>(m < std::ssize(coefficient) ? std::max(min_width, coefficient[m] * frame) : min_width);
      for (auto y = static_cast<int64_t>(std::ceil(first)); y < blocks && static_cast<float>(y) <= last; ++y) {
        if (std::abs(static_cast<float>(y - x) - distance) <= width) keep[x * blocks + y] = keep[y * blocks + x] = 1;
      }
    }
  }
}

}  // namespace spanattn::plan

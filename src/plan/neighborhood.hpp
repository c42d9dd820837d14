// LightX2V's video masks, as maps of blocks. Their quirks define models' outputs, so they are kept exactly.
#pragma once

#include <cstdint>
#include <span>

namespace spanattn::plan {

struct Video {
  static constexpr int kBlock = 128;

  int64_t tokens = 0;
  int64_t frames = 0;

  [[nodiscard]] int64_t blocks() const { return (tokens + kBlock - 1) / kBlock; }
};

// `keep` has blocks() x blocks() bytes.
void original_neighborhood(Video video, uint8_t* keep);
void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, uint8_t* keep);

}  // namespace spanattn::plan

// LightX2V's video masks, as maps of blocks or as runs of them. Their quirks define models' outputs, so they are kept
// exactly.
#pragma once

#include <cstdint>
#include <span>

namespace spanattn::plan {

struct Video {
  static constexpr int kBlock = 128;

  int64_t tokens = 0;
  int64_t frames = 0;

  [[nodiscard]] int64_t blocks() const { return (tokens + kBlock - 1) / kBlock; }
  // Of a row of blocks. The original rule rounds a frame's tokens down, and so may count a 128th more frames.
  [[nodiscard]] int64_t most_runs() const { return frames + frames / kBlock + 8; }
};

// `keep` has blocks() x blocks() bytes.
void original_neighborhood(Video video, uint8_t* keep);
void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, uint8_t* keep);

// `ranges` has blocks() x most_runs() spans, each as q_begin, q_end, k_begin, k_end. Those left over are empty.
void original_neighborhood(Video video, int32_t* ranges);
void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, int32_t* ranges);

}  // namespace spanattn::plan

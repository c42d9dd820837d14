#include "plan/neighborhood.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "plan/region.hpp"

namespace spanattn::plan {
namespace {

// Blocks, in any order. They may overlap, be empty or lie outside the video.
using Runs = std::vector<Interval>;

class OriginalRule {
 public:
  explicit OriginalRule(Video video)
      : frame_(static_cast<int>(ceil_div<int64_t>(video.tokens / video.frames, Video::kBlock))) {
    for (int64_t n = 1; n < video.frames && (n - 1) * frame_ < video.blocks(); ++n) {
      const int parts = n == 1 ? 2 : 8;
      const auto centre = static_cast<int>(n * frame_);
      gaps_.push_back({centre - ceil_div(frame_, parts) + 1, centre + frame_ / parts + 1});
    }
  }

  void add_runs(int row, Runs& runs) const {
    runs.push_back({0, frame_ + 1});
    runs.push_back({row - row % frame_, row - row % frame_ + frame_});
    for (const Interval gap : gaps_) {
      runs.push_back({row + gap.begin, row + gap.end});
      runs.push_back({row - gap.end + 1, row - gap.begin + 1});
    }
  }

 private:
  int frame_;
  Runs gaps_;  // the kept values of |i - j|
};

// The rule compares in float32, so every product is rounded where LightX2V's tensors round it. Rounding keeps order,
// so at each distance in frames a block keeps one run, whose ends never fall from one block to the next.
class CurrentRule {
 public:
  CurrentRule(Video video, std::span<const double> coefficient, double min_width)
      : blocks_(static_cast<int>(video.blocks())) {
    const double frame = static_cast<double>(video.tokens) / static_cast<double>(video.frames) / Video::kBlock;
    frame_ = static_cast<float>(frame);
    for (int64_t m = 0; m < video.frames; ++m) {
      const auto distance = static_cast<float>(static_cast<double>(m) * frame);
      const auto width =
          static_cast<float>(m < std::ssize(coefficient) ? std::max(min_width, coefficient[m] * frame) : min_width);
      const auto excess = [&](int n) { return static_cast<float>(n - blocks_) - distance; };
      distances_.push_back({.gaps = {first_that(2 * blocks_, [&](int n) { return excess(n) >= -width; }) - blocks_,
                                     first_that(2 * blocks_, [&](int n) { return excess(n) > width; }) - blocks_}});
    }
  }

  // Rows must come in rising order.
  void add_runs(int row, Runs& runs) {
    runs.push_back({0, static_cast<int>(frame_) + 1});
    for (int m = 0; m < std::ssize(distances_); ++m) {
      Interval& keepers = distances_[m].keepers;
      while (keepers.begin < blocks_ && kept_by(keepers.begin, m).end <= row) ++keepers.begin;
      while (keepers.end < blocks_ && kept_by(keepers.end, m).begin <= row) ++keepers.end;
      runs.push_back(keepers);
      runs.push_back(kept_by(row, m));
    }
  }

 private:
  struct Distance {
    Interval gaps;     // the kept values of y - x
    Interval keepers;  // the blocks x that keep the last row as their y
  };

  [[nodiscard]] Interval kept_by(int x, int m) const {
    // A float32 floor division: the floor of the exact quotient, which a rounded quotient can miss.
    const auto own_frame = static_cast<float>(std::floor(static_cast<double>(x) / frame_));
    const float first = (own_frame + static_cast<float>(m)) * frame_;
    const float last = (own_frame + static_cast<float>(int64_t{m} + 1)) * frame_;
    return Interval{static_cast<int>(std::ceil(first)), static_cast<int>(last) + 1} &
           Interval{x + distances_[m].gaps.begin, x + distances_[m].gaps.end};
  }

  int blocks_;
  float frame_ = 0;
  std::vector<Distance> distances_;
};

// Calls `visit(row, its runs)`, which are sorted and apart.
template <class Rule, class Visit>
void for_each_row(Video video, Rule& rule, const Visit& visit) {
  const auto blocks = static_cast<int>(video.blocks());
  Runs runs;
  Runs joined;
  for (int row = 0; row < blocks; ++row) {
    runs.clear();
    joined.clear();
    rule.add_runs(row, runs);
    std::erase_if(runs, [&](Interval run) { return !run.overlaps({0, blocks}); });
    std::ranges::sort(runs, {}, &Interval::begin);
    for (const Interval run : runs) {
      if (joined.empty() || joined.back().end < run.begin) joined.emplace_back();
      joined.back() = joined.back() | run.clipped(blocks);
    }
    visit(row, joined);
  }
}

template <class Rule>
void write(Video video, Rule rule, uint8_t* keep) {
  std::fill_n(keep, video.blocks() * video.blocks(), 0);
  for_each_row(video, rule, [&](int row, const Runs& runs) {
    for (const Interval run : runs) std::fill_n(keep + row * video.blocks() + run.begin, run.size(), 1);
  });
}

template <class Rule>
void write(Video video, Rule rule, int32_t* ranges) {
  constexpr int kNumbers = 4;  // of a span
  const KeyTiles blocks{{0, static_cast<int>(video.tokens)}, Video::kBlock};
  std::fill_n(ranges, video.blocks() * video.most_runs() * kNumbers, 0);
  for_each_row(video, rule, [&](int row, const Runs& runs) {
    if (std::ssize(runs) > video.most_runs()) throw std::logic_error("a row of the neighborhood has too many runs");
    int64_t next = row * video.most_runs() * kNumbers;
    for (const Interval run : runs) {
      const Interval queries = blocks.keys_of(row);
      const Interval keys = blocks.keys_of(run);
      for (const int number : {queries.begin, queries.end, keys.begin, keys.end}) ranges[next++] = number;
    }
  });
}

}  // namespace

void original_neighborhood(Video video, uint8_t* keep) { write(video, OriginalRule(video), keep); }
void original_neighborhood(Video video, int32_t* ranges) { write(video, OriginalRule(video), ranges); }

void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, uint8_t* keep) {
  write(video, CurrentRule(video, coefficient, min_width), keep);
}

void current_neighborhood(Video video, std::span<const double> coefficient, double min_width, int32_t* ranges) {
  write(video, CurrentRule(video, coefficient, min_width), ranges);
}

}  // namespace spanattn::plan

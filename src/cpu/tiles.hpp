// Reading a plan: its segments, their rows, and each row's tiles with a bit for each visible cell.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/kernels.hpp"
#include "plan/work.hpp"

namespace spanattn::cpu {

inline constexpr plan::TileShape kTileShape{kTileRows, kTileColumns};

// Those that have rows.
std::vector<plan::Segment> segments_of(const plan::Plan& plan);

inline int count_rows(const plan::Segment& segment) { return ceil_div(segment.sequence.queries.size(), kTileRows); }

// A segment's row as one head sees it.
plan::WorkItem item_at(const Problem& problem, const plan::Plan& plan, const plan::Segment& segment, int row, int head);

class TileReader {
 public:
  enum class Order : uint8_t { kRising, kFalling };

  TileReader(const Problem& problem, const plan::Plan& plan)
      : pattern_(problem.geometry.pattern), pages_(problem.pages), plan_(plan) {
    visits_.reserve(ceil_div(pages_ ? pages_.capacity : plan.batch.keys, kTileColumns));
  }

  // Starts on those of `tiles` that the item visits.
  void start(const plan::WorkItem& item, plan::Interval tiles, Order order);

  // A tile's bits and places last until the next call.
  std::optional<Tile> next();

  struct Bits {
    std::array<ColumnBits, kTileRows> rows;

    Bits operator&(const Bits& other) const;
    Bits operator|(const Bits& other) const;
  };

 private:
  using Places = std::array<Pages::Place, kTileColumns>;

  const Pages::Place* find(plan::Interval columns, Places& places) const;

  const plan::Pattern& pattern_;
  const Pages& pages_;
  const plan::Plan& plan_;
  plan::WorkItem item_;
  std::vector<plan::TileVisit> visits_;  // those to come, the next one last
  Bits visible_{};
  Places places_{};
  Places next_places_{};
};

}  // namespace spanattn::cpu

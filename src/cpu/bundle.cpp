#include "cpu/bundle.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace spanattn::cpu {
namespace {

bool have_same_keys(const Tile& first, const Tile& second) {
  if (first.columns.begin != second.columns.begin) return false;
  // Under a window, each job has other places for the keys that lie before it.
  const auto is_same = [](Pages::Place a, Pages::Place b) { return a.page == b.page && a.token == b.token; };
  return first.places == nullptr ||
         std::equal(first.places, first.places + first.columns.size(), second.places, is_same);
}

}  // namespace

void Bundle::begin(int index, const plan::WorkItem& item, plan::Interval heads, plan::Interval tiles) {
  Member& own = index < std::ssize(members_) ? members_[index] : members_.emplace_back(problem_, plan_);
  own.rows = {item.sequence, item.region.queries, heads};
  member(index).begin(own.rows);
  own.reader.start(item, tiles, TileReader::Order::kRising);
  own.tile = own.reader.next();
}

std::optional<int> Bundle::furthest_behind() const {
  std::optional<int> found;
  int lowest = INT32_MAX;
  for (int index = 0; index < std::ssize(members_); ++index) {
    const std::optional<Tile>& tile = members_[index].tile;
    if (!tile || tile->columns.begin >= lowest) continue;
    lowest = tile->columns.begin;
    found = index;
  }
  return found;
}

void Bundle::attend() {
  while (const std::optional leader = furthest_behind()) {
    std::array<std::pair<int, const Tile*>, kMaxBundle> sharers;
    int count = 0;
    for (int index = *leader; index < std::ssize(members_); ++index) {
      const std::optional<Tile>& tile = members_[index].tile;
      if (tile && (count == 0 || have_same_keys(*tile, *sharers[0].second))) sharers[count++] = {index, &*tile};
    }
    keys_.pack(*leader, rows(*leader), *sharers[0].second, count);
    for (const auto& [index, tile] : std::span(sharers).first(count)) {
      member(index).attend(*tile);
      members_[index].tile = members_[index].reader.next();
    }
  }
}

}  // namespace spanattn::cpu

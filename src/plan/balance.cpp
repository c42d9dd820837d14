#include "plan/balance.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "plan/host_planner.hpp"

namespace spanattn::plan {
namespace {

// Each further stretch costs a rank launches and transfers, so this much uneven work is the cheaper.
constexpr double kToleratedInOneStretch = 1.045;
constexpr double kToleratedForFewerStretches = 0.01;

// Calls `visit` with each run of keys that the item's tiles cover.
template <class Visit>
void for_each_run(const WorkItem& item, int tile_keys, const Visit& visit) {
  if (item.strips == nullptr) return visit(item.region.keys);
  Interval run;
  for_each_tile_in(item, item.tiles, item.region.queries, tile_keys, [&](const TileVisit& tile) {
    if (tile.first_key != run.end) {
      visit(run);
      run.begin = tile.first_key;
    }
    run.end = tile.first_key + tile.columns.size();
  });
  visit(run);
}

int64_t cells_in(const Region& region, Interval rows, Interval keys) {
  if (region.full_keys(rows).contains(keys)) return int64_t{rows.size()} * keys.size();
  int64_t cells = 0;
  for (int row = rows.begin; row < rows.end; ++row) cells += (region.touched_keys({row, row + 1}) & keys).size();
  return cells;
}

double busiest(std::span<const double> costs, std::span<const int32_t> owners, int ranks) {
  std::vector<double> work(ranks);
  for (size_t unit = 0; unit < costs.size(); ++unit) work[owners[unit]] += costs[unit];
  return std::ranges::max(work);
}

// Where on the circle of `units` the arc of `count` starts that costs the nearest to its share among `ranks`. Arcs
// average just that share and neighbours differ by one unit, so some arc comes close.
size_t best_arc(std::span<const double> costs, std::span<const int> units, size_t count, int ranks) {
  const size_t size = units.size();
  const auto starts_stretch = [&](size_t n) { return units[n % size] != units[(n + size - 1) % size] + 1 ? 1 : 0; };
  double total = 0;
  for (const int unit : units) total += costs[unit];
  const double share = total / ranks;
  double cost = 0;
  for (size_t n = 0; n < count; ++n) cost += costs[units[n]];

  size_t best = 0;
  std::tuple<double, int, double> best_flaws{INFINITY, 0, 0};
  for (size_t start = 0; start < size; ++start) {
    const double error = std::abs(cost - share);
    const int new_cuts = 2 - starts_stretch(start) - starts_stretch(start + count);
    const std::tuple flaws{std::max(error, kToleratedForFewerStretches * share), new_cuts, error};
    if (flaws < best_flaws) {
      best = start;
      best_flaws = flaws;
    }
    cost += costs[units[(start + count) % size]] - costs[units[start]];
  }
  return best;
}

// Each rank cuts its arc out of the circle of the units that are left: two cuts a rank. Rising costs give zigzag.
std::vector<int32_t> deal_arcs(std::span<const double> costs, int ranks) {
  std::vector<int32_t> owners(costs.size());
  std::vector<int> units(costs.size());
  std::iota(units.begin(), units.end(), 0);
  for (int rank = 0; !units.empty(); ++rank) {
    const auto count = ceil_div<size_t>(units.size(), ranks - rank);
    const size_t start = best_arc(costs, units, count, ranks - rank);
    for (size_t n = start; n < start + count; ++n) {
      owners[units[n % units.size()]] = rank;
      units[n % units.size()] = -1;
    }
    std::erase(units, -1);
  }
  std::vector<int32_t> numbers(ranks, -1);
  for (int32_t next = 0; int32_t& owner : owners) {
    if (numbers[owner] < 0) numbers[owner] = next++;
    owner = numbers[owner];
  }
  return owners;
}

}  // namespace

void count_cells(const Geometry& geometry, int unit, std::span<double> query_cells, std::span<uint8_t> seen_keys) {
  const int side = std::clamp(unit, 16, 128);
  const KeyTiles query_units{{0, geometry.batch.queries}, unit};
  const KeyTiles key_units{{0, geometry.batch.keys}, unit};
  std::ranges::fill(query_cells, 0);
  std::vector<int64_t> changes(seen_keys.size() + 1);  // in the number of runs that cover a unit
  for_each_item(geometry, {side, side}, [&](const WorkItem& item, int heads_alike) {
    const Interval rows = item.region.queries;
    const Interval row_units = query_units.touching(rows);
    for_each_run(item, side, [&](Interval run) {
      const Interval keys = run & item.region.touched_keys(rows);
      if (keys.empty()) return;
      ++changes[key_units.touching(keys).begin];
      --changes[key_units.touching(keys).end];
      for (int n = row_units.begin; n < row_units.end; ++n) {
        query_cells[n] += static_cast<double>(cells_in(item.region, query_units.keys_of(n) & rows, keys)) * heads_alike;
      }
    });
  });
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  std::transform(changes.begin(), changes.end() - 1, seen_keys.begin(), [](int64_t runs) { return runs > 0 ? 1 : 0; });
}

void deal(std::span<const double> costs, int ranks, std::span<int32_t> owners) {
  const size_t dealt_to = std::min<size_t>(ranks, costs.size());
  for (size_t unit = 0; unit < costs.size(); ++unit)
    owners[unit] = static_cast<int32_t>(unit * dealt_to / costs.size());
  const double in_order = busiest(costs, owners, ranks);
  if (in_order <= kToleratedInOneStretch * std::accumulate(costs.begin(), costs.end(), 0.0) / ranks) return;
  const std::vector arcs = deal_arcs(costs, ranks);
  if (busiest(costs, arcs, ranks) < in_order) std::ranges::copy(arcs, owners.begin());
}

}  // namespace spanattn::plan

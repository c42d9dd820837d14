// The planner against brute force: plans are walked as a kernel walks them, lane by lane.
#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <vector>

#include "host_plan.hpp"
#include "plan/balance.hpp"
#include "plan/cells.hpp"
#include "plan/strips.hpp"

namespace spanattn::testing {
namespace {

using plan::Interval;
using plan::TileVisit;
using plan::WorkItem;
using Layout = Recipe::Layout;
using Sees = std::function<bool(int batch, int head, int i, int j)>;

constexpr std::array kTiles{TileShape{128, 128}, TileShape{256, 128}, TileShape{128, 80},
                            TileShape{64, 128},  TileShape{16, 8},    TileShape{32, 16}};

std::vector<WorkItem> items_of(const Geometry& geometry, const Plan& plan, int cached_keys = 300) {
  const plan::WorkOrder order{
      .band = geometry.band, .heads = geometry.heads, .cached_keys = cached_keys, .least_last_tickets = 3};
  std::vector<WorkItem> items(order.count_tickets(plan));
  for (size_t ticket = 0; ticket < items.size(); ++ticket) items[ticket] = order.item(plan, static_cast<int>(ticket));
  return items;
}

// Calls `mark(row of the item, key)` for each cell that a kernel would keep in a tile.
template <class Mark>
void for_each_kept_cell(const Geometry& geometry, const Plan& plan, const WorkItem& item, const TileVisit& visit,
                        Mark mark) {
  SoloTeam team;
  for (int first_row = 0; first_row < item.region.queries.size(); first_row += plan::kFragmentRows) {
    for (int lane = 0; lane < 32; ++lane) {
      plan::CellBits bits = plan::CellBits::all();
      if (visit.tests != 0) bits = plan::band_cells(visit, first_row, lane);
      if ((visit.tests & TileVisit::kTestPattern) != 0) {
        bits = bits & plan::PatternCells(item, visit, first_row, lane).visible(plan, geometry.pattern, team);
      }
      for (int n = 0; n < plan.tile.keys / 2; ++n) {
        const int row = first_row + lane / 4 + n / 2 % 2 * 8;
        const bool is_kept = (bits.rows[n / 2 % 2] >> (n / 4 * 2 + n % 2) & 1) != 0;
        if (is_kept && row < item.region.queries.size())
          mark(row, visit.first_key + (n / 4 * 8 + lane % 4 * 2 + n % 2 - visit.columns.begin));
      }
    }
  }
}

// Each query must be in one item a head, and each visible cell, and no other, be kept once.
void expect_exact(const Geometry& geometry, const Plan& plan, const Sees& sees) {
  const plan::Batch& batch = geometry.batch;
  std::vector<int> owners(static_cast<size_t>(batch.rows) * geometry.heads * batch.queries);
  for (const WorkItem& item : items_of(geometry, plan)) {
    const Interval rows = item.region.queries;
    std::vector<std::vector<int>> kept(rows.size(), std::vector<int>(batch.keys));
    int tiles = 0;
    bool was_promised_open = false;
    plan::for_each_tile(item, rows, plan.tile.keys, [&](const TileVisit& visit) {
      ++tiles;
      EXPECT_EQ(was_promised_open, tiles > 1 && visit.tests == 0);
      was_promised_open = visit.next_is_open != 0;
      for_each_kept_cell(geometry, plan, item, visit, [&](int row, int key) { ++kept.at(row).at(key); });
    });
    ASSERT_EQ(tiles, item.tile_count);
    ASSERT_FALSE(was_promised_open);
    for (int i = rows.begin; i < rows.end; ++i) {
      ++owners.at((item.sequence.batch * geometry.heads + item.head) * batch.queries + i);
      for (int j = 0; j < batch.keys; ++j) {
        ASSERT_EQ(kept[i - rows.begin][j], sees(item.sequence.batch, item.head, i, j) ? 1 : 0)
            << "cell " << i << ", " << j;
      }
    }
  }
  EXPECT_EQ(std::ranges::count(owners, 1), std::ssize(owners));
}

// Each seed takes another tile shape and layout, and is also planned transposed.
void expect_exact_for_seeds(int seeds, Recipe recipe, const std::function<void(Plan&)>& squeeze = {}) {
  for (int seed = 0; seed < seeds && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    recipe.layout = static_cast<Layout>(seed / kTiles.size() % 3);
    const TileShape tile = kTiles[seed % kTiles.size()];
    const RandomMask mask(seed, recipe);
    const Geometry geometry = geometry_of(mask);
    ASSERT_TRUE(geometry.is_exact);
    expect_exact(geometry, HostPlan(geometry, tile, squeeze).get(),
                 [&](int b, int h, int i, int j) { return mask.sees(b, h, i, j); });
    const Geometry transposed = geometry.transposed();
    expect_exact(transposed, HostPlan(transposed, tile, squeeze).get(),
                 [&](int b, int h, int j, int i) { return mask.sees(b, h, i, j); });
  }
}

TEST(Planner, SequencesAlone) { expect_exact_for_seeds(180, {.leaves = 0}); }
TEST(Planner, UnionsOfSpans) { expect_exact_for_seeds(360, {.max_tokens = 400, .only_spans = true}); }
TEST(Planner, UnionsOfManySpans) {
  expect_exact_for_seeds(108, {.max_tokens = 400, .max_spans = 300, .only_spans = true});
}
TEST(Planner, SingleMasks) { expect_exact_for_seeds(360, {.max_tokens = 400}); }
TEST(Planner, Combinations) { expect_exact_for_seeds(360, {.leaves = 3, .max_spans = 40}); }
TEST(Planner, TheLongestExpressions) {
  expect_exact_for_seeds(108, {.max_tokens = 200, .leaves = plan::Pattern::kMaxLeaves});
}
TEST(Planner, DenseMasks) { expect_exact_for_seeds(180, {.leaves = 0, .dense_masks = 1}); }
TEST(Planner, DenseMasksAmongOthers) { expect_exact_for_seeds(72, {.leaves = 2, .dense_masks = plan::kMaxDenseMasks}); }
TEST(Planner, DocumentsAndBits) {
  expect_exact_for_seeds(144, {.max_tokens = 400, .leaves = 2, .with_functions = true});
}
TEST(Planner, GarbageIsClamped) { expect_exact_for_seeds(360, {.leaves = 2, .max_spans = 40, .with_garbage = true}); }

void expect_exact_parts(int seeds, Recipe recipe) {
  for (int seed = 0; seed < seeds && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    recipe.layout = static_cast<Layout>(seed / kTiles.size() % 3);
    const TileShape tile = kTiles[seed % kTiles.size()];
    RandomMask whole(seed, recipe);
    const RandomMask::Part part = whole.random_part();
    spanattn_mask mask = *whole.mask();
    mask.terms = part.terms.data();
    const auto sees = [&](int b, int h, int i, int j) {
      return whole.sees(b, h + static_cast<int>(part.place.first_head), i + part.place.first_query,
                        j + part.place.first_key);
    };
    const Geometry geometry = api::CheckedMask(&mask, part.extent, &part.place).geometry();
    expect_exact(geometry, HostPlan(geometry, tile).get(), sees);
    const Geometry transposed = geometry.transposed();
    expect_exact(transposed, HostPlan(transposed, tile).get(),
                 [&](int b, int h, int j, int i) { return sees(b, h, i, j); });
  }
}

TEST(Planner, PartsOfSingleMasks) { expect_exact_parts(900, {.max_tokens = 700}); }
TEST(Planner, PartsOfManySpans) { expect_exact_parts(180, {.max_tokens = 700, .max_spans = 300, .only_spans = true}); }
TEST(Planner, PartsOfCombinations) { expect_exact_parts(360, {.max_tokens = 500, .leaves = 3, .dense_masks = 1}); }
TEST(Planner, PartsOfThinMaps) {
  expect_exact_parts(180, {.max_tokens = 9000, .max_queries = 40, .leaves = 2, .dense_masks = 1, .thin_maps = true});
}
TEST(Planner, PartsOfDocumentsAndBits) {
  expect_exact_parts(144, {.max_tokens = 500, .leaves = 2, .with_functions = true});
  expect_exact_parts(36, {.max_tokens = 9000, .max_queries = 40, .with_functions = true});
}
TEST(Planner, PartsOfGarbage) { expect_exact_parts(360, {.max_tokens = 500, .leaves = 2, .with_garbage = true}); }

TEST(Planner, APartOfACausalBatchNeedsNoPlanAndNoBandBelowTheDiagonal) {
  constexpr int64_t kTokens = plan::kMaxTokens;
  const std::array expression{terms::causal()};
  const spanattn_mask causal = mask(expression);
  const auto geometry_at = [&](int64_t first_query, int64_t first_key) {
    const spanattn_part part{sizeof(part), first_query, first_key, 0, kTokens, kTokens, 1};
    return api::CheckedMask(&causal, {1, 256, 256, 1}, &part).geometry();
  };
  EXPECT_EQ(geometry_at(kTokens - 256, 0).band, plan::Band{});
  EXPECT_EQ(plan::count_tiles(geometry_at(kTokens - 256, 0), {128, 128}).full, 4);
  EXPECT_EQ(plan::count_tiles(geometry_at(0, kTokens - 256), {128, 128}).partial, 0);
  EXPECT_EQ(plan::count_tiles(geometry_at(kTokens - 256, kTokens - 256), {128, 128}).partial, 2);
  EXPECT_EQ(Plan(geometry_at(1000, 900), {128, 128}, nullptr).bytes, 0U);
}

void leave_least_room_for_lists(Plan& plan) { plan.list_capacity = std::min(plan.list_capacity, 2U * plan.span_count); }

// Every row that touches more than one word then shares its neighbours' strips.
void leave_one_strip_a_row(Plan& plan) {
  static std::vector<plan::Strip> strips;
  plan.strips_per_row = 1;
  plan.first_spare = plan.pattern_heads * plan.pattern_rows;
  plan.spare_count = int64_t{plan.batch.rows} * ceil_div(plan.batch.keys, plan.word_keys()) + plan.segment_count + 1;
  strips = std::vector<plan::Strip>(plan.first_spare + 2 * plan.spare_count * plan.pattern_heads);
  plan.strips = strips.data();
}

TEST(Planner, StaysExactWithCoarseBins) {
  expect_exact_for_seeds(72, {.max_tokens = 400, .max_spans = 300, .only_spans = true}, leave_least_room_for_lists);
}

TEST(Planner, StaysExactWhenRowsShareStrips) {
  expect_exact_for_seeds(72, {.max_tokens = 900, .leaves = 2}, leave_one_strip_a_row);
}

// Tiles so narrow that a row has many words, and bins have columns.
void expect_exact_long_rows(int seeds, Recipe recipe, const std::function<void(Plan&)>& squeeze = {}) {
  recipe.max_tokens = 4000;
  recipe.max_queries = 60;
  for (int seed = 0; seed < seeds && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    recipe.layout = static_cast<Layout>(seed % 3);
    const RandomMask mask(seed, recipe);
    const Geometry geometry = geometry_of(mask);
    expect_exact(geometry, HostPlan(geometry, {seed % 2 == 0 ? 4 : 16, 8}, squeeze).get(),
                 [&](int b, int h, int i, int j) { return mask.sees(b, h, i, j); });
  }
}

TEST(Planner, LongRowsOfCombinations) { expect_exact_long_rows(150, {.leaves = 3, .thin_maps = true}); }
TEST(Planner, LongRowsOfKeyMasks) {
  expect_exact_long_rows(90, {.thin_maps = true});
  expect_exact_long_rows(45, {.leaves = 0, .dense_masks = 2, .thin_maps = true});
}
TEST(Planner, LongRowsOfManySpans) {
  const Recipe recipe{.max_spans = 400, .only_spans = true};
  expect_exact_long_rows(24, recipe);
  expect_exact_long_rows(24, recipe, leave_least_room_for_lists);
  expect_exact_long_rows(24, recipe, leave_one_strip_a_row);
}

// Exactness alone would allow visiting every tile.
TEST(Planner, VisitsOnlyTilesThatSpansTouch) {
  for (int seed = 0; seed < 120; ++seed) {
    const RandomMask mask(seed, {.max_tokens = 600, .max_spans = seed % 2 == 0 ? 6 : 80, .only_spans = true});
    const Geometry geometry = geometry_of(mask);
    const TileShape tile = kTiles[seed / 2 % kTiles.size()];
    const HostPlan plan(geometry, tile);
    for (const WorkItem& item : items_of(geometry, plan.get())) {
      plan::for_each_tile(item, item.region.queries, tile.keys, [&](const TileVisit& visit) {
        int cells = 0;
        for_each_kept_cell(geometry, plan.get(), item, visit, [&](int, int) { ++cells; });
        EXPECT_GT(cells, 0) << "seed " << seed;
      });
    }
  }
}

TEST(Planner, SortsADenseMasksTilesIntoHiddenOpenAndPartial) {
  constexpr int kTokens = 256;
  std::vector<float> values(kTokens * kTokens);
  std::array expression{terms::of_kind(SPANATTN_DENSE)};
  expression[0].map = tensor(values.data(), SPANATTN_FLOAT32, {kTokens, kTokens});
  const spanattn_mask dense = mask(expression);
  const Geometry geometry = api::CheckedMask(&dense, {1, kTokens, kTokens, 1}).geometry();
  for (int i = 0; i < 128; ++i) std::fill_n(&values[i * kTokens + 128], 128, -INFINITY);
  EXPECT_EQ(plan::count_tiles(geometry, {128, 128}).full, 3);
  EXPECT_EQ(plan::count_tiles(geometry, {128, 128}).partial, 0);
  EXPECT_EQ(*HostPlan(geometry, {128, 128}).get().masks_add, 0);
  values.back() = 0.5F;
  EXPECT_EQ(plan::count_tiles(geometry, {128, 128}).partial, 1);
  EXPECT_EQ(*HostPlan(geometry, {128, 128}).get().masks_add, 1);
}

TEST(Planner, HandsOutLongerTilesFirst) {
  for (int seed = 0; seed < 60; ++seed) {
    const RandomMask mask(seed, {.max_tokens = 2000, .max_spans = 20, .only_spans = true});
    Geometry geometry = geometry_of(mask);
    geometry.batch.rows = 1;
    const HostPlan plan(geometry, {64, 64});
    EXPECT_TRUE(std::ranges::is_sorted(items_of(geometry, plan.get(), 1 << 20), std::greater{}, &WorkItem::tile_count));
  }
}

TEST(Planner, DealsEachHeadsTilesOnceHoweverHeadsAreGrouped) {
  constexpr int kHeads = 30;
  constexpr int kRows = 7;
  const Plan plan(api::CheckedMask(nullptr, {2, kRows * 16, 100, kHeads}).geometry(), {16, 16}, nullptr);
  constexpr int kSeeds = 200;  // first without sweeps, then with them
  for (int run = 0; run < 2 * kSeeds; ++run) {
    const int seed = run % kSeeds;
    const int per_ticket = seed % 2 == 0 ? 1 : 3;
    const plan::WorkOrder order{.heads = kHeads / per_ticket,
                                .heads_per_key_head = 3 / per_ticket,
                                .heads_per_ticket = per_ticket,
                                .cached_keys = seed % 11 * 100,
                                .least_last_tickets = seed,
                                .sweeping_tickets = run / kSeeds * 20};
    std::vector<int> dealt(2 * kHeads * kRows);
    for (int n = 0; n < order.count_tickets(plan) * per_ticket; ++n) {
      const WorkItem item = order.around(plan, n / per_ticket).item(plan, n / per_ticket, n % per_ticket);
      ++dealt.at((item.sequence.batch * kHeads + item.head) * kRows + item.region.queries.begin / 16);
    }
    EXPECT_EQ(std::ranges::count(dealt, 1), std::ssize(dealt)) << "run " << run;
  }
}

TEST(Planner, CausalNeedsNoPlanAndStartsWithItsLongestTile) {
  constexpr int kTokens = 1 << 20;
  const std::array expression{terms::causal(), terms::band(-kTokens, 5), terms::both()};
  const spanattn_mask causal = mask(expression);
  const Geometry geometry = api::CheckedMask(&causal, {1, kTokens, kTokens, 1}).geometry();
  const Plan plan(geometry, {128, 128}, nullptr);
  EXPECT_EQ(plan.bytes, 0U);
  const std::vector items = items_of(geometry, plan);
  EXPECT_EQ(items.front().tile_count, kTokens / 128);
  EXPECT_TRUE(std::ranges::is_sorted(items, std::greater{}, &WorkItem::tile_count));
}

TEST(Planner, ReachesTheLastTokenThatAnIntCanCount) {
  constexpr int64_t kTokens = plan::kMaxTokens;
  const std::array expression{terms::band(-200, 0)};
  const spanattn_mask window = mask(expression);
  const Geometry geometry = api::CheckedMask(&window, {1, 100, kTokens, 1}).geometry();
  const Plan plan(geometry, {128, 128}, nullptr);
  const WorkItem item = items_of(geometry, plan).at(0);
  int cells = 0;
  plan::for_each_tile(item, item.region.queries, 128, [&](const TileVisit& visit) {
    for_each_kept_cell(geometry, plan, item, visit, [&](int row, int key) {
      const int64_t behind = kTokens - 100 + row - key;
      cells += behind >= 0 && behind <= 200 ? 1 : -1;
    });
  });
  EXPECT_EQ(cells, 100 * 201);
}

TEST(Planner, OrdersMoreSequencesAndRowsThanOneWindow) {
  std::vector<int64_t> offsets{0};
  for (int s = 0; s < 3 * plan::kSortWindow; ++s) offsets.push_back(offsets.back() + (s == 5 ? 16 * 300 : s % 3));
  const int64_t tokens = offsets.back();
  std::array<int64_t, 2> everything{0, tokens};
  const spanattn_tensor range = tensor(everything.data(), SPANATTN_INT64, {1, 2});
  const std::array expression{terms::spans(range, range), terms::band(-3, 0), terms::both()};
  spanattn_mask packed = mask(expression);
  packed.cu_seqlens_q = packed.cu_seqlens_k = tensor(offsets.data(), SPANATTN_INT64, {std::ssize(offsets)});
  const Geometry geometry = api::CheckedMask(&packed, {1, tokens, tokens, 1}).geometry();
  expect_exact(geometry, HostPlan(geometry, {16, 8}).get(), [&](int, int, int i, int j) {
    return j <= i && i - j <= 3 && std::ranges::upper_bound(offsets, i) == std::ranges::upper_bound(offsets, j);
  });
}

TEST(Planner, SortsManySequencesWithinWindowsUnlessTheyAreShort) {
  const auto first_length = [](int unit) {
    std::vector<int64_t> offsets{0};
    for (int s = 0; s < 2 * plan::kSortWindow; ++s) offsets.push_back(offsets.back() + int64_t{unit} * (1 + s % 3));
    spanattn_mask packed{.size = sizeof(packed)};
    packed.cu_seqlens_q = packed.cu_seqlens_k = tensor(offsets.data(), SPANATTN_INT64, {std::ssize(offsets)});
    const Geometry geometry = api::CheckedMask(&packed, {1, offsets.back(), offsets.back(), 1}).geometry();
    return items_of(geometry, HostPlan(geometry, {128, 128}).get()).front().sequence.keys.size();
  };
  EXPECT_EQ(first_length(40), 120);
  EXPECT_EQ(first_length(4), 4);
}

TEST(Planner, OnePlanServesReadersThatSkipShortSequencesAndOthers) {
  std::array<int64_t, 6> q_offsets{0, 32, 65, 70, 70, 400};
  std::array<int64_t, 6> k_offsets{0, 32, 40, 80, 90, 100};
  spanattn_mask packed{.size = sizeof(packed)};
  packed.cu_seqlens_q = tensor(q_offsets.data(), SPANATTN_INT64, {6});
  packed.cu_seqlens_k = tensor(k_offsets.data(), SPANATTN_INT64, {6});
  const Geometry geometry = api::CheckedMask(&packed, {1, 410, 100, 1}).geometry();
  const HostPlan memory(geometry, {128, 128});
  const auto first_queries = [&](bool skips_short) {
    Plan plan = memory.get();
    plan.skips_short = skips_short;
    std::vector<int> firsts;
    for (const WorkItem& item : items_of(geometry, plan)) firsts.push_back(item.region.queries.begin);
    std::ranges::sort(firsts);
    return firsts;
  };
  EXPECT_EQ(first_queries(false), (std::vector{0, 32, 65, 70, 198, 326, 400}));
  EXPECT_EQ(first_queries(true), (std::vector{32, 65, 70, 198, 326}));
}

// The planner asks its team's size for each span, tile and strip that it looks at, and ends each step with a reduction.
struct CountingTeam : SoloTeam {
  int64_t work = 0;

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the planner is a template over its team
  int size() { return ++work, 1; }
  uint32_t or_all(uint32_t bits) { return ++work, bits; }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

struct Cost {
  double bytes = 0;
  double work = 0;  // the planner's, and a kernel's in walking words and testing spans
  double tiles = 0;
};

Cost cost_of(const Geometry& geometry) {
  const HostPlan host_plan(geometry, {16, 8});
  const Plan& plan = host_plan.get();
  CountingTeam team;
  if (plan.bin_count > 0) plan.span_tally->listed = 0;
  for (int64_t row = 0; row < plan.pattern_rows && !plan.always_shares_strips(); ++row) {
    plan::plan_row(plan, geometry.band, geometry.pattern, row, team);
  }
  for (int64_t row = 0; row < plan.pattern_rows && plan.may_share_strips(); ++row) {
    plan::plan_group(plan, geometry.band, geometry.pattern, row, team);
    plan::take_strips(plan, geometry.band, row, team);
  }
  int64_t tiles = 0;
  for (const WorkItem& item : items_of(geometry, plan)) {
    tiles += item.tile_count;
    for (const plan::Strip& strip : std::span(item.strips, item.strip_count)) {
      team.work += int64_t{strip.words.size()} * (1 + count_bits(strip.partial) * ceil_div(strip.spans.count, 32));
    }
  }
  return {static_cast<double>(plan.bytes), static_cast<double>(team.work), static_cast<double>(tiles)};
}

// Masks of any length, from pieces that are joined by &.
class GrowingMask {
 public:
  explicit GrowingMask(int64_t tokens) : tokens_(tokens) {}

  void window() { add(terms::band(-100, 0)); }

  void packed() {
    std::vector<int64_t>& offsets = integers_.emplace_back();
    for (int64_t offset = 0; offset <= tokens_; offset += 250) offsets.push_back(offset);
    offsets_ = tensor(offsets.data(), SPANATTN_INT64, {std::ssize(offsets)});
  }

  // Hides random stretches of 16 keys, and all from `end` on.
  void key_row(int kind, int64_t end = INT64_MAX) {
    std::vector<uint8_t>& row = maps_.emplace_back(tokens_);
    std::mt19937 random(kind);  // the same keys at every length
    for (int64_t key = 0; key < std::min(tokens_, end); key += 16) std::fill_n(&row[key], 16, random() % 2);
    spanattn_term term = terms::blocks(tensor(row.data(), SPANATTN_BOOL, {tokens_, tokens_}), 1, 1);
    term.map.strides[0] = 0;
    term.kind = kind;
    add(term);
  }

  void coarse_diagonal(int64_t blocks) {
    std::vector<uint8_t>& keep = maps_.emplace_back(blocks * blocks);
    for (int64_t n = 0; n < blocks; ++n) keep[n * blocks + n] = 1;
    add(terms::blocks(tensor(keep.data(), SPANATTN_BOOL, {blocks, blocks}), tokens_ / blocks, tokens_ / blocks));
  }

  // `span(n)` gives q_begin, q_end, k_begin, k_end and the kind.
  void spans(int64_t count, const std::function<std::array<int64_t, 5>(int64_t)>& span, bool or_window = false) {
    std::vector<int64_t>& numbers = integers_.emplace_back();
    for (int64_t n = 0; n < count; ++n) std::ranges::copy(span(n), std::back_inserter(numbers));
    std::array columns{tensor(numbers.data(), SPANATTN_INT64, {count, 2}),
                       tensor(&numbers[2], SPANATTN_INT64, {count, 2}), tensor(&numbers[4], SPANATTN_INT64, {count})};
    for (spanattn_tensor& column : columns) column.strides[0] = 5;
    add(terms::spans(columns[0], columns[1], columns[2]));
    if (or_window) terms_.insert(terms_.end(), {terms::band(-100, 0), terms::either()});
  }

  // Three keys each, for most queries.
  void stripes(int64_t spacing) {
    const int64_t count = tokens_ / spacing;
    spans(count, [&](int64_t n) {
      return std::array<int64_t, 5>{n * 37 % (tokens_ / 8), tokens_ - n * 11 % (tokens_ / 8), n * spacing,
                                    n * spacing + 3, 0};
    });
  }

  [[nodiscard]] Geometry geometry() const {
    spanattn_mask whole = mask(terms_);
    whole.cu_seqlens_q = whole.cu_seqlens_k = offsets_;
    return api::CheckedMask(&whole, {1, tokens_, tokens_, 1}).geometry();
  }

  [[nodiscard]] int64_t tokens() const { return tokens_; }

 private:
  void add(const spanattn_term& term) {
    terms_.push_back(term);
    if (terms_.size() > 1) terms_.push_back(terms::both());
  }

  int64_t tokens_;
  spanattn_tensor offsets_{};
  std::vector<spanattn_term> terms_;
  std::deque<std::vector<int64_t>> integers_;
  std::deque<std::vector<uint8_t>> maps_;
};

// In both passes, at four times the length. What grew with the square would be four times over.
void expect_in_proportion(double tile_growth, const std::function<void(GrowingMask&)>& build) {
  constexpr int64_t kTokens = 1 << 14;
  constexpr double kAllowance = 1.3;
  std::array masks{GrowingMask(kTokens), GrowingMask(4 * kTokens)};
  std::ranges::for_each(masks, build);
  for (const bool is_transposed : {false, true}) {
    SCOPED_TRACE(is_transposed ? "backward" : "forward");
    const auto cost = [&](const GrowingMask& mask) {
      return cost_of(is_transposed ? mask.geometry().transposed() : mask.geometry());
    };
    const Cost small = cost(masks[0]);
    const Cost large = cost(masks[1]);
    EXPECT_LE(large.bytes / small.bytes, kAllowance * 4);
    EXPECT_LE(large.tiles / small.tiles, kAllowance * tile_growth);
    EXPECT_LE(large.work / small.work, kAllowance * tile_growth);
  }
}

TEST(Growth, AKeyRowUnderAWindowOrInSequences) {
  for (const int kind : {SPANATTN_BLOCKS, SPANATTN_DENSE}) {
    expect_in_proportion(4, [&](GrowingMask& mask) { mask.window(), mask.key_row(kind); });
    expect_in_proportion(4, [&](GrowingMask& mask) { mask.packed(), mask.key_row(kind); });
    expect_in_proportion(4, [&](GrowingMask& mask) { mask.key_row(kind, 512); });
  }
}

TEST(Growth, AWindowOrTheFirstKeys) {
  expect_in_proportion(4, [](GrowingMask& mask) {
    mask.spans(1, [&](int64_t) { return std::array<int64_t, 5>{0, mask.tokens(), 0, 4, 0}; }, true);
    mask.key_row(SPANATTN_DENSE);
  });
}

TEST(Growth, ACoarseMap) {
  expect_in_proportion(16, [](GrowingMask& mask) { mask.coarse_diagonal(32); });
}

TEST(Growth, SpansThatCoverMostQueries) {
  expect_in_proportion(16, [](GrowingMask& mask) { mask.stripes(200); });
  expect_in_proportion(4, [](GrowingMask& mask) { mask.stripes(16), mask.window(); });
}

// Each lies across nearly all queries and keys, but only a few pass through any one bin.
TEST(Growth, ATileTestsFewOfManyDiagonals) {
  constexpr int64_t kTokens = 1 << 13;
  constexpr int64_t kDiagonals = 1024;
  GrowingMask mask(kTokens);
  mask.spans(kDiagonals, [&](int64_t n) { return std::array<int64_t, 5>{n * 7, kTokens, 0, kTokens - n * 7, 3}; });
  const Geometry geometry = mask.geometry();
  const HostPlan plan(geometry, {16, 8});
  int longest = 0;
  for (const WorkItem& item : items_of(geometry, plan.get())) {
    for (const plan::Strip& strip : std::span(item.strips, item.strip_count))
      longest = std::max(longest, strip.spans.count);
  }
  EXPECT_LT(longest, kDiagonals / 8);
}

TEST(Balance, CountsEveryVisibleCellAndWithoutAPatternNoOther) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed, {.leaves = seed % 5 / 2, .layout = static_cast<Layout>(seed % 3)});
    const spanattn_extent extent = mask.extent();
    const int unit = std::array{1, 16, 50, 128}[seed % 4];
    std::vector<double> cells(ceil_div<size_t>(extent.queries, unit));
    std::vector<uint8_t> seen(ceil_div<size_t>(extent.keys, unit));
    for (int plane = 0; plane < extent.batch * extent.heads; ++plane) {
      for (int cell = 0; cell < extent.queries * extent.keys; ++cell) {
        const int64_t i = cell / extent.keys;
        const int64_t j = cell % extent.keys;
        if (!mask.sees(static_cast<int>(plane / extent.heads), static_cast<int>(plane % extent.heads), i, j)) continue;
        ++cells[i / unit];
        seen[j / unit] = 1;
      }
    }
    std::vector<double> counted(cells.size(), -1);
    std::vector<uint8_t> flagged(seen.size(), 9);
    check(spanattn_count_cells(mask.mask(), extent, nullptr, unit, counted.data(), flagged.data()));
    EXPECT_TRUE(std::ranges::equal(counted, cells, std::greater_equal{}));
    EXPECT_TRUE(std::ranges::equal(flagged, seen, std::greater_equal{}));
    if (!geometry_of(mask).pattern.empty()) continue;
    EXPECT_EQ(counted, cells);
    EXPECT_EQ(flagged, seen);
  }
}

TEST(Balance, DealsEqualCountsAndCostsInFewStretches) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const int ranks = 1 + seed % 40;
    std::vector<double> costs(64 * ranks + seed % 7);
    const int period = 50 + 37 * seed;
    for (int unit = 0; unit < std::ssize(costs); ++unit) costs[unit] = unit % period;
    std::vector<int32_t> owners(costs.size());
    plan::deal(costs, ranks, owners);
    std::vector<double> work(ranks);
    std::vector<int> counts(ranks);
    int stretches = 0;
    for (size_t unit = 0; unit < costs.size(); ++unit) {
      work.at(owners[unit]) += costs[unit];
      ++counts[owners[unit]];
      stretches += unit == 0 || owners[unit] != owners[unit - 1] ? 1 : 0;
    }
    EXPECT_LE(std::ranges::max(work), 1.05 * std::reduce(work.begin(), work.end()) / ranks);
    EXPECT_LE(std::ranges::max(counts) - std::ranges::min(counts), 1);
    EXPECT_LT(stretches, 2 * ranks);
  }
}

}  // namespace
}  // namespace spanattn::testing

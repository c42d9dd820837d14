// Cut rows against whole ones: the pieces must cover the same keys once, and meet again at the merge.
#include <gtest/gtest.h>

#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "core/pages.hpp"
#include "host_plan.hpp"
#include "plan/decoding.hpp"
#include "plan/list_order.hpp"
#include "plan/packing.hpp"

namespace spanattn::testing {
namespace {

using plan::Decoding;
using plan::DecodingPiece;
using plan::Interval;
using plan::LastWave;
using plan::WorkItem;
using Row = std::tuple<int, int, int>;  // batch row, head, first query

Recipe::Layout layout_of(int seed) { return static_cast<Recipe::Layout>(seed % 3); }

Row row_of(const WorkItem& item) { return {item.sequence.batch, item.head, item.region.queries.begin}; }

void add_tiles(const WorkItem& item, int tile_keys, std::map<Row, std::multiset<int>>& tiles) {
  std::multiset<int> own;
  plan::for_each_tile(item, item.region.queries, tile_keys,
                      [&](const plan::TileVisit& visit) { own.insert(visit.first_key); });
  ASSERT_EQ(own.size(), item.tile_count);
  ASSERT_TRUE(own.empty() || !item.region.queries.empty());
  tiles[row_of(item)].merge(own);
}

TEST(LastWave, PiecesVisitEachTileOnceAndAreAllMerged) {
  size_t merged_rows = 0;
  for (int seed = 0; seed < 900; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed, {.max_tokens = 900, .leaves = seed / 3 % 3, .layout = layout_of(seed)});
    const Geometry geometry = geometry_of(mask);
    const HostPlan host_plan(geometry, {128, 8});
    const Plan& plan = host_plan.get();
    const plan::WorkOrder order{.band = geometry.band, .heads = geometry.heads};
    const LastWave wave{.clusters = 2 + seed % 41, .results = 2 + seed % 41 * (1 + seed % 2) / 2, .most_pieces = 7};
    const LastWave::Cut cut = wave.cut(order.count_tickets(plan));

    std::map<Row, std::multiset<int>> whole, pieced;
    std::map<Row, std::vector<int>> written, read;
    for (int ticket = 0; ticket < order.count_tickets(plan); ++ticket) add_tiles(order.item(plan, ticket), 8, whole);
    for (int ticket = 0; ticket < cut.tickets; ++ticket) {
      const WorkItem item = LastWave::item(order, plan, cut, ticket);
      add_tiles(item, 8, pieced);
      ASSERT_LT(item.result, wave.results);
      if (item.result >= 0) written[row_of(item)].push_back(item.result);
    }
    for (int n = 0; n < wave.results / 2; ++n) {
      const plan::Split split = LastWave::split(order, plan, cut, n);
      for (int piece = 0; split.count > 1 && piece < split.count; ++piece)
        read[{split.batch, split.heads.begin, split.queries.begin}].push_back(split.result(piece));
    }
    ASSERT_EQ(pieced, whole);
    ASSERT_EQ(read, written);
    merged_rows += read.size();
  }
  EXPECT_GT(merged_rows, 500U);
}

std::vector<DecodingPiece> pieces_of(const Decoding& decoding, const Plan& plan, int share) {
  std::vector<DecodingPiece> pieces;
  SoloTeam team;
  Decoding::Cursor cursor = decoding.start(plan, share, team);
  for (DecodingPiece piece; decoding.take_next(plan, cursor, team, piece);) pieces.push_back(piece);
  return pieces;
}

std::vector<DecodingPiece> pieces_of(const Decoding& decoding, const Plan& plan) {
  std::vector<DecodingPiece> pieces;
  for (int share = 0; share < decoding.shares; ++share)
    std::ranges::copy(pieces_of(decoding, plan, share), std::back_inserter(pieces));
  return pieces;
}

TEST(Decoding, EachQueryIsServedOnceWithEachOfItsKeysOnce) {
  size_t all_results = 0;
  for (int seed = 0; seed < 1200; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(
        seed, {.max_tokens = 200, .leaves = seed / 3 % 2, .with_garbage = seed % 5 == 0, .layout = layout_of(seed)});
    const Geometry geometry = geometry_of(mask);
    if (!geometry.pattern.empty()) continue;
    const Decoding decoding{.band = geometry.band,
                            .heads = 1,
                            .most_queries = 100,
                            .shares = 1 + seed % 23,
                            .has_fixed_cuts = seed / 6 % 2 == 0,
                            .step_bits = 2};
    const HostPlan host_plan(geometry, {64, 8}, [&](Plan& plan) { plan.decoded_queries = decoding.most_queries; });
    const Plan& plan = host_plan.get();

    std::map<std::pair<int, int>, int> owners;
    std::map<std::pair<int, int>, std::multiset<int>> keys;
    std::set<int> results, records;
    int next_index = 0;
    for (const DecodingPiece& piece : pieces_of(decoding, plan)) {
      ASSERT_EQ(piece.index, next_index);
      next_index = (piece.index + 1) % piece.split.count;
      if (piece.split.count > 1) {
        ASSERT_TRUE(results.insert(piece.split.result(piece.index)).second);
        ASSERT_TRUE(piece.index > 0 || records.insert(piece.record).second);
        ASSERT_TRUE(decoding.has_fixed_cuts || *results.rbegin() < 2 * decoding.shares);
        ASSERT_TRUE(!decoding.has_fixed_cuts || piece.index == 0 ||
                    (piece.keys.begin - piece.sequence.keys.begin) % 4 == 0);
      }
      for (int i = piece.sequence.queries.begin; i < piece.sequence.queries.end; ++i) {
        owners[{piece.sequence.batch, i}] += piece.index == 0 ? 1 : 0;
        const Interval seen = decoding.band.within(piece.sequence).touched_keys({i, i + 1}) & piece.keys;
        for (int j = seen.begin; j < seen.end; ++j) keys[{piece.sequence.batch, i}].insert(j);
      }
    }
    ASSERT_EQ(next_index, 0);
    all_results += results.size();
    for (int b = 0; b < geometry.batch.rows; ++b) {
      for (int i = 0; i < geometry.batch.queries; ++i) {
        for (int j = 0; owners.contains({b, i}) && j < geometry.batch.keys; ++j)
          ASSERT_EQ((keys[{b, i}].count(j)), mask.sees(b, 0, i, j) ? 1U : 0U);
      }
    }

    // Without lengths of queries, one kernel has them all.
    const plan::WorkOrder order{.band = geometry.band};
    const bool has_rest = geometry.batch.q_bounds || geometry.batch.queries > decoding.most_queries;
    for (int ticket = 0; has_rest && ticket < order.count_tickets(plan); ++ticket) {
      const WorkItem item = order.item(plan, ticket);
      for (int i = item.region.queries.begin; i < item.region.queries.end; ++i) ++owners[{item.sequence.batch, i}];
    }
    ASSERT_EQ(std::ranges::count(owners | std::views::values, 1), geometry.batch.rows * geometry.batch.queries);
  }
  EXPECT_GT(all_results, 1000U);
}

TEST(Decoding, EvenPiecesHoldEachSeenKeyOnce) {
  const std::vector<int32_t> lengths{0, 1, 64, 65, 1000, 4000, -5, 9000};
  const plan::Batch batch{.rows = 8,
                          .queries = 3,
                          .keys = 4000,
                          .k_bounds = {lengths.data(), 1},
                          .whole_queries = {0, 3},
                          .whole_keys = {0, 4000}};
  const Decoding decoding{.heads = 1, .most_queries = 3, .step_bits = 6};
  for (const int pieces : {1, 2, 7, 63}) {
    for (int row = 0; row < batch.rows; ++row) {
      int next = 0;
      for (int index = 0; index < pieces; ++index) {
        const DecodingPiece piece = decoding.even_piece(batch, row, index, pieces);
        EXPECT_EQ(piece.split.result(index), row * pieces + index);
        EXPECT_TRUE(piece.keys.empty() || piece.keys.begin == next);
        next += piece.keys.size();
      }
      EXPECT_EQ(next, std::clamp(lengths[row], 0, 4000));
    }
  }
}

TEST(Decoding, SharesOfVeryUnequalSequencesAreEqual) {
  std::vector<int32_t> lengths{100, 100000, 3000, 170, 41000, 9000};
  Geometry geometry;
  geometry.batch = {.rows = 6,
                    .queries = 1,
                    .keys = 100000,
                    .k_bounds = {lengths.data(), 1},
                    .whole_queries = {0, 1},
                    .whole_keys = {0, 100000}};
  const Decoding decoding{.heads = 1, .most_queries = 1, .shares = 33, .step_bits = 6};
  for (int share = 0; share < decoding.shares; ++share) {
    int keys = 0;
    for (const DecodingPiece& piece : pieces_of(decoding, Plan(geometry, {64, 64}, nullptr), share))
      keys += piece.keys.size();
    EXPECT_LE(keys, 1.01 * 153270 / 33);
  }
}

TEST(Decoding, PacksHoldEachHeadOnceAndReadOneKeyHead) {
  const Decoding decoding{.heads = 21, .heads_per_key_head = 7, .packed_heads = 3};
  int next = 0;
  for (int pack = 0; pack < decoding.packs(); ++pack) {
    const Interval heads = decoding.heads_of(pack);
    EXPECT_EQ(heads.begin, next);
    EXPECT_EQ(heads.begin / 7, (heads.end - 1) / 7);
    next = heads.end;
  }
  EXPECT_EQ(next, 21);
}

TEST(PackedHeads, RowsHoldEachHeadsQueriesOnceInWholeFragments) {
  using plan::PackedHeads;
  for (int group = 1; group <= 40; ++group) {
    for (const int queries : {1, 17, 40, 100, 128, 700}) {
      const PackedHeads packed = PackedHeads::choose(group, queries, queries == 700, 0);
      const int tile = packed.queries(PackedHeads::kRows);
      ASSERT_EQ(group % packed.count, 0);
      std::multiset<std::pair<int, int>> held, wanted;
      for (int row = 0; row < PackedHeads::kRows; ++row) {
        ASSERT_EQ(packed.head_at(row), packed.head_at(row / 16 * 16));
        if (packed.query_at(row) < tile) held.emplace(packed.head_at(row), packed.query_at(row));
      }
      for (int n = 0; n < packed.count * tile; ++n) wanted.emplace(n / tile, n % tile);
      ASSERT_EQ(held, wanted);
    }
  }
  EXPECT_EQ(PackedHeads::choose(4, 32, false, 0.02).count, 4);
  EXPECT_EQ(PackedHeads::choose(4, 256, false, 0.02).count, 1);
  EXPECT_EQ(PackedHeads::choose(14, 1, false, 0.02).count, 7);
}

TEST(ListOrder, FinishesEachKeyHeadBeforeTheNext) {
  const Decoding decoding{.heads = 60, .heads_per_key_head = 20, .packed_heads = 10};
  constexpr int kQueries = 7;
  constexpr int kPieces = 5;
  int ticket = 0;
  for (int flat_head = 0; flat_head < 2 * 3; ++flat_head) {
    for (int query = 0; query < kQueries; ++query) {
      for (int n = 0; n < 2 * kPieces; ++n) {
        const plan::ListPiece own = plan::list_piece_of(ticket++, decoding, kQueries, kPieces);
        ASSERT_EQ(std::tuple(own.row, own.query, own.piece, decoding.heads_of(own.pack).begin),
                  std::tuple(flat_head / 3, query, n / 2, flat_head % 3 * 20 + n % 2 * 10));
      }
    }
  }
}

TEST(Divisor, IsExactAtTheEdges) {
  for (const int value : {1, 2, 3, 7, 16, 48, 255, 1000, 65537, (1 << 30) + 1, INT32_MAX}) {
    for (const int dividend :
         {0, value - 1, value, INT32_MAX / value * value - 1, INT32_MAX / value * value, INT32_MAX})
      EXPECT_EQ(Divisor(value).divide(dividend), dividend / value);
  }
}

}  // namespace
}  // namespace spanattn::testing

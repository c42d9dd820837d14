// The index arithmetic that the quantiser and the 8-bit kernels share.
#include "cuda/kernels/quantised.hpp"

#include <gtest/gtest.h>

#include <map>
#include <set>

#include "host_plan.hpp"

namespace spanattn::testing {
namespace {

using cuda::column_at_byte;
using cuda::swizzled_offset;

// Byte e of a lane's word, in the left side of a product of 32 keys, multiplies byte 4 (lane % 4) + e of each 16 in V.
TEST(Quantised, ALanesScoresMeetTheirOwnValues) {
  for (int sixteen = 0; sixteen < cuda::kRecordKeys; sixteen += 16) {
    for (int lane = 0; lane < 4; ++lane) {
      for (int e = 0; e < 4; ++e) {
        const int column = sixteen + 8 * (e / 2) + 2 * lane + e % 2;
        EXPECT_EQ(column_at_byte(sixteen + 4 * lane + e), column);
        EXPECT_EQ(cuda::lane_of_column(column), lane);
      }
    }
  }
}

TEST(Quantised, TheSwizzleIsThatOfTheTensorCores) {
  for (int row = 0; row < 128; ++row) {
    for (int byte = 0; byte < 128; ++byte) {
      EXPECT_EQ(swizzled_offset<128>(row, byte), row * 128 + (byte / 16 ^ row % 8) * 16 + byte % 16);
      if (byte >= 64) continue;
      EXPECT_EQ(swizzled_offset<64>(row, byte), row * 64 + (byte / 16 ^ row / 2 % 4) * 16 + byte % 16);
    }
  }
}

TEST(Quantised, EachVisitedTileHasARecordOfExactlyItsKeys) {
  using Tiles = cuda::KeyPieces<8>;
  int64_t visits = 0;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const auto layout = static_cast<Recipe::Layout>(seed % 3);
    const RandomMask mask(seed,
                          {.max_tokens = 200, .leaves = seed / 3 % 2, .with_garbage = seed % 5 == 0, .layout = layout});
    const Geometry geometry = geometry_of(mask);
    const HostPlan host_plan(geometry, {16, Tiles::kSize});
    const Plan& plan = host_plan.get();

    std::map<int, Tiles::Piece> records;
    std::set<std::pair<int, int>> keys;
    for (int number = 0; number < Tiles::count(plan.batch); ++number) {
      const Tiles::Piece& piece = records[number] = Tiles::at(plan, number);
      for (int key = piece.keys.begin; key < piece.keys.end; ++key)
        ASSERT_TRUE(keys.emplace(piece.sequence.batch, key).second);
    }

    const plan::WorkOrder order{.band = geometry.band};
    for (int ticket = 0; ticket < order.count_tickets(plan); ++ticket) {
      const plan::WorkItem item = order.item(plan, ticket);
      plan::for_each_tile(item, item.region.queries, Tiles::kSize, [&](const plan::TileVisit& visit) {
        const int tile = (visit.first_key - item.sequence.keys.begin) / Tiles::kSize;
        const Tiles::Piece& piece = records.at(Tiles::first_of(plan.batch, item.sequence) + tile);
        EXPECT_EQ(piece.sequence.index, item.sequence.index);
        EXPECT_EQ(piece.keys.begin, visit.first_key);
        EXPECT_EQ(piece.keys.size(), visit.columns.size());
        ++visits;
      });
    }
  }
  EXPECT_GT(visits, 10000);
}

}  // namespace
}  // namespace spanattn::testing

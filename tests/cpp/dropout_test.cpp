// A fragment's dropout bits against the rule for one cell, with the lanes' trade done on the host.
#include <gtest/gtest.h>

#include <array>

#include "core/dropout_cells.hpp"

namespace spanattn::testing {
namespace {

constexpr uint64_t kSeed = 0xFEDCBA9876543210;
constexpr uint32_t kThreshold = 30000;
constexpr int kSequence = 3;
constexpr int kHead = 5;
constexpr int kLanes = 32;

bool keeps(int i, int j) {
  const DropoutDraw drawn = DropoutDraw::of(kSeed, kSequence, kHead, i / 16, i % 8, j / 16, j % 8 / 2);
  return (drawn.words[2 * (j % 16 / 8) + i % 16 / 8] >> (16 * (j % 2)) & 0xFFFFU) >= kThreshold;
}

struct Drawn {
  plan::CellBits own;
  std::array<plan::CellBits, kLanes> lanes;

  [[nodiscard]] uint32_t of(int word, int lane) const { return lanes.at(lane).rows[word]; }
};

template <int kColumns, bool kByKeys>
void check_lane(const DropoutFragment<kColumns, kByKeys>& fragment, int lane) {
  const plan::CellBits kept = fragment.kept(lane, [&](const auto& draw) {
    Drawn drawn{.own = draw(lane)};
    for (int other = 0; other < kLanes; ++other) drawn.lanes.at(other) = draw(other);
    return drawn;
  });
  for (int cell = 0; cell < kColumns / 2; ++cell) {
    const int bit = cell / 2;
    const int row = fragment.first_row + lane / 4 + 8 * (cell % 2);
    const int column = bit / 2 * 8 + 2 * (lane % 4) + bit % 2 - fragment.empty_columns + fragment.first_column;
    if (row < 0 || column < fragment.first_column) continue;
    ASSERT_EQ((kept.rows[cell % 2] >> bit & 1) != 0, kByKeys ? keeps(column, row) : keeps(row, column))
        << "row " << row << ", column " << column << ", empty columns " << fragment.empty_columns;
  }
}

template <int kColumns, bool kByKeys>
void check_fragments() {
  for (const int first_row : {-5, 0, 32, 41, 56}) {
    for (const int first_column : {0, 160, 161, 168, 175}) {
      for (const int empty_columns : {0, 1, 8, 15, 35, kColumns - 1}) {
        for (int lane = 0; lane < kLanes; ++lane) {
          check_lane<kColumns, kByKeys>({kSeed, kThreshold, kSequence, kHead, first_row, first_column, empty_columns},
                                        lane);
        }
      }
    }
  }
}

TEST(DropoutFragment, KeepsTheSpecifiedCellsOfQueries) {
  check_fragments<128, false>();
  check_fragments<80, false>();
}

TEST(DropoutFragment, KeepsTheSpecifiedCellsOfKeys) { check_fragments<64, true>(); }

}  // namespace
}  // namespace spanattn::testing

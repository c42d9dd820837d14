// What becomes of a released program's struct once the library's has grown.
#include "api/structs.hpp"

#include <gtest/gtest.h>

namespace spanattn::testing {
namespace {

struct Grown {
  uint32_t size;
  int32_t released;
  int32_t added;
};

constexpr size_t released_size(const Grown*) { return offsetof(Grown, added); }

TEST(AGrownStruct, IsReadOnlyUpToItsSize) {
  const Grown given{.size = offsetof(Grown, added), .released = 1, .added = 2};
  const Grown copy = api::read_struct("given", &given);
  EXPECT_EQ(copy.released, 1);
  EXPECT_EQ(copy.added, 0);
}

TEST(AGrownStruct, IsWrittenOnlyUpToItsSize) {
  Grown given{.size = offsetof(Grown, added), .released = 1, .added = 2};
  api::write_struct("given", {.released = 3, .added = 4}, &given);
  EXPECT_EQ(given.size, offsetof(Grown, added));
  EXPECT_EQ(given.released, 3);
  EXPECT_EQ(given.added, 2);
}

TEST(AGrownStruct, IsNeverSmallerThanWhenReleased) {
  Grown given{.size = offsetof(Grown, added) - 1};
  EXPECT_THROW(api::read_struct("given", &given), Failure);
  EXPECT_THROW(api::write_struct("given", {.released = 3}, &given), Failure);
  EXPECT_EQ(given.released, 0);
}

}  // namespace
}  // namespace spanattn::testing

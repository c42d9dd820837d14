#include "cuda/unusable.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace spanattn::cuda {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;

TEST(Unusable, AnOldDriverCanBeUpdatedOrBuiltFor) {
  EXPECT_THAT(with_old_driver(12040, 13000), AllOf(HasSubstr("supports CUDA 12.4"), HasSubstr("built with CUDA 13.0"),
                                                   EndsWith("update the driver, or build spanattn with an nvcc 12.x")));
}

TEST(Unusable, NoOtherToolkitIsOfferedWhereNoneWouldHelp) {
  EXPECT_THAT(with_old_driver(11080, 13000), EndsWith("update the driver"));
  EXPECT_THAT(with_old_driver(12020, 12090), EndsWith("update the driver"));
  EXPECT_THAT(with_old_driver(0, 12080), EndsWith("install one that supports CUDA 12.8"));
}

TEST(Unusable, OnlyAGpuThatNoBackEndServesIsToldToBeReplaced) {
  EXPECT_THAT(with_other_gpu(7, 5, "8.0 or later"), HasSubstr("this GPU has 7.5; use an Ampere GPU"));
  EXPECT_THAT(with_other_gpu(8, 0, "9.0"), EndsWith("this GPU has 8.0"));
}

}  // namespace
}  // namespace spanattn::cuda

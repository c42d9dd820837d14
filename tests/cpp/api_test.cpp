// The C ABI and its C++ header, as a C++ program uses them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <spanattn/spanattn.hpp>

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace spanattn::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Property;
using ::testing::Throws;

auto fails_with(spanattn_status status, const char* text) {
  return Throws<Error>(AllOf(Property(&Error::status, status), Property(&Error::what, HasSubstr(text))));
}

class Call : public ::testing::Test {
 protected:
  spanattn_tensor floats(std::initializer_list<int64_t> shape) {
    return tensor(memory.data(), SPANATTN_FLOAT32, shape);
  }
  void expect_refusal(spanattn_status status, const char* text) {
    EXPECT_THAT([&] { prepare(valid); }, fails_with(status, text));
  }

  std::vector<float> memory = std::vector<float>(4096, 7);
  spanattn_call valid = call(floats({2, 5, 4, 8}), floats({2, 7, 2, 8}), floats({2, 7, 2, 3}));
};

TEST_F(Call, OnTheHostGoesToCpu) {
  const spanattn_dispatch dispatch = prepare(valid);
  EXPECT_EQ(dispatch.backend, SPANATTN_CPU);
  EXPECT_EQ(dispatch.is_fallback, 0);
}

TEST_F(Call, ThatFallsBackSaysWhy) {
  valid.v = floats({2, 7, 2, 577});
  const spanattn_dispatch dispatch = prepare(valid);
  EXPECT_EQ(dispatch.backend, SPANATTN_PORTABLE);
  EXPECT_EQ(dispatch.is_fallback, 1);
  EXPECT_THAT(dispatch.reason, HasSubstr("cpu does not support head size 577"));
}

TEST_F(Call, OnAnotherDeviceGoesToPortableWithoutFallingBack) {
  valid.q.device = valid.k.device = valid.v.device = {SPANATTN_OTHER_DEVICE, 0};
  const spanattn_dispatch dispatch = prepare(valid);
  EXPECT_EQ(dispatch.backend, SPANATTN_PORTABLE);
  EXPECT_EQ(dispatch.is_fallback, 0);
  EXPECT_THAT(dispatch.reason, HasSubstr("sm90 cannot run on"));
}

TEST_F(Call, ThatOnlyPythonCanRunWritesNothing) {
  valid.backend = SPANATTN_PORTABLE;
  valid.out = floats({2, 5, 4, 3});
  EXPECT_THAT([&] { forward(valid); }, fails_with(SPANATTN_UNSUPPORTED, "portable"));
  EXPECT_THAT(memory, ::testing::Each(7));
}

TEST_F(Call, ThatMergesNeedsLseAndTakesNoParts) {
  valid.merges = 1;
  valid.out = floats({2, 5, 4, 3});
  expect_refusal(SPANATTN_BAD_VALUE, "lse is absent");
  valid.lse = floats({2, 5, 4});
  EXPECT_EQ(prepare(valid).backend, SPANATTN_CPU);
  valid.lse_parts = floats({2, 5, 4, 2});
  expect_refusal(SPANATTN_BAD_VALUE, "a merged lse has no parts");
}

TEST_F(Call, ThatIsAPartMustLieInsideTheWhole) {
  spanattn_part part{.size = sizeof(part), .first_key = 3, .total_queries = 5, .total_keys = 10, .total_heads = 4};
  valid.part = &part;
  EXPECT_EQ(prepare(valid).backend, SPANATTN_CPU);
  for (const int64_t first : {int64_t{-1}, int64_t{4}, INT64_MAX}) {
    part.first_key = first;
    expect_refusal(SPANATTN_BAD_VALUE, "part.first_key is");
  }
}

TEST(Merge, WeighsResultsByTheirSumsAndRefusesBeforeItWrites) {
  std::array values{1.0F, 5.0F, 9.0F};
  std::array sums{std::log(3.0F), 0.0F, 9.0F};
  const auto out_at = [&](int n) { return tensor(&values.at(n), SPANATTN_FLOAT32, {1, 1, 1}); };
  const auto lse_at = [&](int n) { return tensor(&sums.at(n), SPANATTN_FLOAT32, {1, 1}); };
  const std::array outs{out_at(0), out_at(1)};
  const std::array lses{lse_at(0), lse_at(1)};
  EXPECT_THAT([&] { merge(outs, lses, out_at(2), out_at(2)); }, fails_with(SPANATTN_BAD_VALUE, "lse has 3 dimensions"));
  EXPECT_EQ(values[2], 9);
  merge(outs, lses, out_at(2), lse_at(2));
  EXPECT_FLOAT_EQ(values[2], 2);
  EXPECT_FLOAT_EQ(sums[2], std::log(4.0F));
}

TEST(Deal, RefusesCostsThatCannotBeShared) {
  const std::array<double, 2> costs{1, NAN};
  std::array<int32_t, 2> owners{};
  EXPECT_EQ(spanattn_deal(costs.data(), 2, 2, owners.data()), SPANATTN_BAD_VALUE);
  EXPECT_EQ(spanattn_deal(costs.data(), 1, 0, owners.data()), SPANATTN_BAD_VALUE);
  EXPECT_EQ(spanattn_deal(costs.data(), 1, 3, owners.data()), SPANATTN_OK);
}

TEST_F(Call, ForcingAnUnusableBackendFails) {
  valid.backend = SPANATTN_SM90;
  expect_refusal(SPANATTN_UNSUPPORTED, "sm90 cannot run on cpu");
  valid.backend = 99;
  expect_refusal(SPANATTN_BAD_VALUE, "backend is 99");
}

TEST_F(Call, NamesAValueTensorOfAnotherLength) {
  valid.v = floats({2, 6, 2, 3});
  expect_refusal(SPANATTN_BAD_VALUE, "v has 6 tokens but k has 7");
}

TEST_F(Call, NamesAMixedDtype) {
  valid.k.dtype = SPANATTN_FLOAT16;
  expect_refusal(SPANATTN_BAD_TYPE, "k is float16 but q is float32");
}

TEST_F(Call, NamesNullData) {
  valid.q.data = nullptr;
  expect_refusal(SPANATTN_BAD_VALUE, "q has shape [2, 5, 4, 8] but its data is null");
}

TEST_F(Call, NamesATensorOnAnotherDevice) {
  valid.v.device = cuda_device(1);
  expect_refusal(SPANATTN_BAD_VALUE, "v is on cuda:1");
}

TEST_F(Call, RefusesTooManyTokens) {
  valid.q.shape[1] = int64_t{1} << 30;
  expect_refusal(SPANATTN_BAD_VALUE, "under 2^31");
}

TEST_F(Call, RefusesAWrongOrBroadcastOutput) {
  valid.out = floats({2, 5, 4, 8});
  expect_refusal(SPANATTN_BAD_VALUE, "[2, 5, 4, 3]");
  valid.out = floats({2, 5, 4, 3});
  valid.out.strides[1] = 0;
  expect_refusal(SPANATTN_BAD_VALUE, "out has a stride of 0");
}

TEST_F(Call, RefusesAScaleThatIsNotFinite) {
  valid.scale = NAN;
  EXPECT_NO_THROW(prepare(valid));
  valid.has_scale = 1;
  expect_refusal(SPANATTN_BAD_VALUE, "scale is nan");
}

TEST_F(Call, OfTheBackwardPassNeedsTheForwardResultsAndWholeGradients) {
  spanattn_gradients gradients{
      .size = sizeof(gradients), .dout = floats({2, 5, 4, 3}), .dq = valid.q, .dk = valid.k, .dv = valid.v};
  valid.gradients = &gradients;
  valid.out = gradients.dout;
  expect_refusal(SPANATTN_BAD_VALUE, "lse is absent");
  valid.lse = floats({2, 5, 4});
  EXPECT_NO_THROW(prepare(valid));
  gradients.dk = floats({2, 7, 4, 8});
  expect_refusal(SPANATTN_BAD_VALUE, "dk has shape [2, 7, 4, 8]");
}

TEST_F(Call, MayComeFromTheReleasedHeader) {
  valid.size = offsetof(spanattn_call, out_residual);
  valid.out = floats({2, 5, 4, 3});
  valid.out_residual = valid.out;  // lies past its end
  EXPECT_NO_THROW(prepare(valid));
  valid.size = sizeof(valid);
  expect_refusal(SPANATTN_BAD_VALUE, "out_residual is given");
}

TEST_F(Call, NeedsItsSize) {
  valid.size = 0;
  expect_refusal(SPANATTN_BAD_VALUE, "call.size is 0");
  EXPECT_EQ(spanattn_forward(nullptr), SPANATTN_BAD_VALUE);
}

TEST_F(Call, FromALaterHeaderWorksUnlessItUsesNewFields) {
  struct {
    spanattn_call call;
    int64_t later_option;
  } later{valid, 0};
  later.call.size = sizeof(later);
  EXPECT_NO_THROW(prepare(later.call));
  later.later_option = 1;
  EXPECT_THAT([&] { prepare(later.call); }, fails_with(SPANATTN_BAD_VALUE, "does not have"));
}

TEST_F(Call, FillsADispatchFromALaterHeaderAndRefusesOneWithoutItsSize) {
  struct {
    spanattn_dispatch dispatch;
    int64_t later_result;
  } later{};
  EXPECT_THAT([&] { check(spanattn_prepare(&valid, &later.dispatch)); },
              fails_with(SPANATTN_BAD_VALUE, "dispatch.size is 0"));
  EXPECT_THAT([&] { check(spanattn_prepare(&valid, nullptr)); }, fails_with(SPANATTN_BAD_VALUE, "dispatch is null"));
  later.dispatch.size = sizeof(later);
  check(spanattn_prepare(&valid, &later.dispatch));
  EXPECT_EQ(later.dispatch.size, sizeof(later));
  EXPECT_EQ(later.dispatch.backend, SPANATTN_CPU);
  EXPECT_EQ(later.later_result, 0);
}

TEST(Mask, HasItsTermsAsFarApartAsTheirSizeSays) {
  struct Later {
    spanattn_term term;
    int64_t later_option = 0;
  };
  std::array expression{Later{terms::causal()}, Later{terms::band(0, 0)}, Later{terms::both()}};
  for (Later& later : expression) later.term.size = sizeof(later);
  spanattn_mask diagonal = mask();
  diagonal.terms = &expression[0].term;
  diagonal.term_count = expression.size();
  EXPECT_EQ(count_tiles(diagonal, {1, 1024, 1024, 1}).skipped, 8 * 7);
  expression[2].later_option = 1;
  EXPECT_THAT([&] { count_tiles(diagonal, {1, 8, 8, 1}); }, fails_with(SPANATTN_BAD_VALUE, "does not have"));
}

TEST(Mask, MustBePostfix) {
  for (const std::vector<spanattn_term>& expression :
       {std::vector{terms::causal(), terms::both()}, std::vector{terms::causal(), terms::causal()}}) {
    EXPECT_THAT([&] { count_tiles(mask(expression), {1, 8, 8, 1}); }, fails_with(SPANATTN_BAD_VALUE, "postfix"));
  }
}

TEST(Mask, OnTheHostHasItsValuesChecked) {
  std::array<int32_t, 3> offsets{0, 6, 4};
  spanattn_mask packed = mask();
  packed.cu_seqlens_q = packed.cu_seqlens_k = tensor(offsets.data(), SPANATTN_INT32, {3});
  EXPECT_THAT([&] { check(spanattn_check_mask(&packed, {1, 8, 8, 1})); },
              fails_with(SPANATTN_BAD_VALUE, "cu_seqlens_q[2] is 4 after 6"));
  offsets[2] = 8;
  EXPECT_EQ(spanattn_check_mask(&packed, {1, 8, 8, 1}), SPANATTN_OK);
}

TEST(Mask, CausalTilesAreATriangle) {
  const std::array expression{terms::causal()};
  const spanattn_tile_counts counts = count_tiles(mask(expression), {2, 1024, 1024, 3});
  EXPECT_EQ(counts.partial, 2 * 3 * 8);
  EXPECT_EQ(counts.full, 2 * 3 * 28);
  EXPECT_EQ(counts.skipped, 2 * 3 * 28);
}

TEST(Mask, NeighborhoodKeepsLightX2VsBlocksAsFullTiles) {
  constexpr int64_t kTokens = 32760;
  constexpr int64_t kBlocks = 256;
  std::vector<uint8_t> keep(kBlocks * kBlocks);
  check(spanattn_neighborhood(kTokens, 21, nullptr, 0, 1, keep.data()));
  EXPECT_EQ(std::reduce(keep.begin(), keep.end(), 0), 24211);

  const std::array expression{terms::blocks(tensor(keep.data(), SPANATTN_BOOL, {kBlocks, kBlocks}))};
  const spanattn_tile_counts counts = count_tiles(mask(expression), {1, kTokens, kTokens, 1});
  int64_t in_the_short_last_column = 0;
  for (int64_t row = 1; row <= kBlocks; ++row) in_the_short_last_column += keep[row * kBlocks - 1];
  EXPECT_EQ(counts.partial, in_the_short_last_column);
  EXPECT_EQ(counts.full + counts.partial, 24211);
}

}  // namespace
}  // namespace spanattn::testing

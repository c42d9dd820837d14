// The CPU back end through the C ABI, at each instruction-set level that runs here.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cfenv>
#include <cstdlib>
#include <cstring>
#include <string>

#include "cpu/levels.hpp"
#include "cpu/simd/amx.hpp"
#include "plain_attention.hpp"

namespace spanattn::testing {
namespace {

constexpr const char* kLevelVariable = "SPANATTN_CPU_LEVEL";

std::vector<std::string> levels_here() {
  std::vector<std::string> levels{"baseline"};
  const cpu::Processor& processor = cpu::this_processor();
  if (processor.has_avx2) levels.emplace_back("avx2");
  if (processor.has_avx512) levels.emplace_back("avx512");
  if (processor.has_avx512_bf16) levels.emplace_back("avx512_bf16");
  if (processor.has_amx && processor.permits_amx()) levels.emplace_back("amx");
  return levels;
}

Pick seeded_pick(unsigned seed) {
  return [random = std::mt19937_64(seed)](int64_t lowest, int64_t highest) mutable {
    return std::uniform_int_distribution(lowest, highest)(random);
  };
}

// The usual inputs have so few digits that their dot products are exact in any order.
void fill_with_many_digits(std::initializer_list<HostTensor*> tensors, unsigned seed) {
  const Pick any = seeded_pick(seed);
  for (HostTensor* tensor : tensors) tensor->fill([&] { return any(-(1 << 20), 1 << 20); });
}

void run_both_passes(const HostCall& call) {
  check(call.forward());
  check(call.backward());
}

void expect_the_bits_of_one_thread(HostCall& call, int threads) {
  call.call.threads = 1;
  run_both_passes(call);
  const std::vector alone = call.take_results();
  call.call.threads = threads;
  run_both_passes(call);
  EXPECT_TRUE(call.take_results() == alone);
}

double norm(const std::vector<double>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

double sum_of_squares(const HostTensor& tensor) {
  double sum = 0;
  tensor.for_each_index([&](const Index& index) { sum += tensor.at(index) * tensor.at(index); });
  return sum;
}

void expect_plain_attention(const HostCall& call, const RandomMask& mask) {
  run_both_passes(call);
  PlainAttention plain(call, mask);
  const auto errors_of = [&](const HostTensor* result) {
    std::vector errors = plain.values_of(result);
    auto error = errors.begin();
    result->for_each_index([&](const Index& index) {
      *error = *error == result->at(index) ? 0 : *error - result->at(index);  // lse may be infinite
      ++error;
    });
    return errors;
  };
  const int dtype = call.call.q.dtype;
  const double tolerance = dtype == SPANATTN_BFLOAT16 ? 3.7e-3 : dtype == SPANATTN_FLOAT16 ? 5e-4 : 1e-5;
  EXPECT_LE(norm(errors_of(call.out)), tolerance * norm(plain.values_of(call.out)));
  EXPECT_THAT(errors_of(call.lse), ::testing::Each(::testing::DoubleNear(0, 1e-5)));
  // Against the largest gradient: with broadcast inputs, one's terms may cancel to nothing.
  double size = 0;
  for (const HostTensor* gradient : call.backward_results()) size = std::max(size, norm(plain.values_of(gradient)));
  for (const HostTensor* gradient : call.backward_results()) EXPECT_LE(norm(errors_of(gradient)), 2 * tolerance * size);
}

class CpuLevel : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { setenv(kLevelVariable, GetParam().c_str(), 1); }
  void TearDown() override { unsetenv(kLevelVariable); }
};

TEST_P(CpuLevel, IsTheOneThatTheEnvironmentNames) {
  const char* name = nullptr;
  check(spanattn_cpu_level(&name));
  EXPECT_EQ(name, GetParam());
}

TEST_P(CpuLevel, AgreesWithPlainAttentionUnderRandomMasksAndOptions) {
  for (int seed = 0; seed < 45; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed, {.max_tokens = 400,
                                 .leaves = seed % 4,
                                 .dense_masks = seed % 5 == 0 ? 1 : 0,
                                 .layout = static_cast<Recipe::Layout>(seed % 3)});
    expect_plain_attention(HostCall(mask.extent(), mask.mask(), 24, seeded_pick(seed)), mask);
  }
}

TEST_P(CpuLevel, AgreesWithPlainAttentionAtAnyHeadSize) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed, {.max_tokens = 50, .leaves = seed % 2});
    expect_plain_attention(HostCall(mask.extent(), mask.mask(), 256, seeded_pick(seed)), mask);
  }
}

TEST_P(CpuLevel, GivesTheSameBitsOnAnyNumberOfThreads) {
  // Keys that are split, rows of keys that take turns at dq, and batch rows that take turns at a bias's gradient.
  const std::array<spanattn_extent, 3> extents{{{1, 2, 5000, 2}, {1, 600, 800, 1}, {3, 140, 300, 2}}};
  const std::array causal{terms::causal()};
  const spanattn_mask band = mask(causal);
  for (int seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE(seed);
    HostCall call(extents[seed % 3], seed % 2 == 0 ? nullptr : &band, 8, seeded_pick(seed));
    expect_the_bits_of_one_thread(call, 5);
  }
}

// On one thread, short jobs come in runs and finish their own queries. With more threads than jobs, none does.
TEST_P(CpuLevel, GivesTheSameBitsWhetherJobsOwnTheirQueriesOrNot) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed,
                          {.max_tokens = 400, .leaves = seed % 2, .layout = static_cast<Recipe::Layout>(seed % 3)});
    HostCall call(mask.extent(), mask.mask(), 8, seeded_pick(seed));
    expect_the_bits_of_one_thread(call, 64);
  }
}

// The Python tests have this too, but only these run under the sanitizers, with clang and on Arm.
TEST_P(CpuLevel, GivesTheSameBitsWhetherFewRowsPackTheirKeysOrNot) {
  constexpr int kLargestHead = 192;
  const std::array window{terms::band(-100, 0)};
  const spanattn_mask band = mask(window);
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const Pick whole_vectors = [any = seeded_pick(seed)](int64_t lowest, int64_t highest) {
      return highest == kLargestHead ? 32 * any(1, highest / 32) : any(lowest, highest);
    };
    HostCall call({2, 1 + seed % 2, 1 + 7 * seed, 4}, seed % 3 == 0 ? &band : nullptr, kLargestHead, whole_vectors);
    fill_with_many_digits({call.q}, seed);
    call.call.scale = 0x1p-17;
    call.call.has_scale = 1;
    check(call.forward());
    const std::vector as_given = call.take_results();
    const std::unique_ptr spread = call.k->with_gaps();
    call.call.k = spread->view();
    check(call.forward());
    EXPECT_TRUE(call.take_results() == as_given);
  }
}

// Scores near 1e9 leave one key all the weight. These hold only if both passes sum to the same bits.
TEST_P(CpuLevel, GivesExactGradientsWhereOneKeyHasAllTheWeight) {
  constexpr int kLargestHead = 192;
  constexpr int kKeys = 150;
  std::vector<int32_t> lists(size_t{20} * kKeys);
  std::ranges::generate(lists, [n = 0]() mutable { return 7 * n++ % kKeys; });
  for (int seed = 0; seed < 72; ++seed) {
    SCOPED_TRACE(seed);
    const Pick plain = [seed](int64_t lowest, int64_t highest) -> int64_t {
      if (highest == kLargestHead) return 32 * (1 + seed / 12);
      return lowest == SPANATTN_BFLOAT16 && highest == SPANATTN_FLOAT32 ? lowest + seed % 3 : lowest;
    };
    const int queries = seed % 2 == 0 ? 1 : 20;
    const std::array term{spanattn_term{.size = sizeof(spanattn_term),
                                        .kind = SPANATTN_INDICES,
                                        .map = tensor(lists.data(), SPANATTN_INT32, {1, queries, 1, kKeys})}};
    const spanattn_mask listed = mask(term);
    const HostCall call({1, queries, kKeys, 1}, seed % 4 < 2 ? nullptr : &listed, kLargestHead, plain);
    fill_with_many_digits({call.q, call.k, call.v, call.dout}, seed);
    run_both_passes(call);
    EXPECT_EQ(sum_of_squares(*call.dq), 0);
    EXPECT_EQ(sum_of_squares(*call.dk), 0);
    if (queries == 1) {
      EXPECT_EQ(sum_of_squares(*call.dv), sum_of_squares(*call.dout));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuLevel, ::testing::ValuesIn(levels_here()),
                         [](const auto& level) { return level.param; });

TEST(Cpu, NeitherUsesNorChangesTheCallersRounding) {
  const HostCall call({1, 300, 300, 2}, nullptr, 24, seeded_pick(1));
  run_both_passes(call);
  const std::vector to_nearest = call.take_results();
  std::fesetround(FE_UPWARD);
  run_both_passes(call);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(call.take_results() == to_nearest);
}

#ifdef __x86_64__
TEST(Cpu, ChoosesTheFastestLevelThatItMayUse) {
  cpu::Processor processor{.has_avx2 = true, .has_avx512 = true, .has_avx512_bf16 = true};
  EXPECT_STREQ(cpu::choose_level(processor, "").name, "avx512_bf16");
  processor.is_intel = true;
  EXPECT_STREQ(cpu::choose_level(processor, "").name, "avx512");
  EXPECT_STREQ(cpu::choose_level(processor, "avx512_bf16").name, "avx512_bf16");
  processor.has_amx = true;
  EXPECT_STREQ(cpu::choose_level(processor, "").name, "avx512");
  EXPECT_ANY_THROW(cpu::choose_level(processor, "amx"));
  processor.permits_amx = [] { return true; };
  EXPECT_STREQ(cpu::choose_level(processor, "").name, "amx");
  processor.permits_amx = [] {
    ADD_FAILURE() << "asked for AMX, though another level was named";
    return true;
  };
  EXPECT_STREQ(cpu::choose_level(processor, "avx2").name, "avx2");
}

TEST(Cpu, NeitherUsesNorChangesTheCallersTileConfiguration) {
  if (levels_here().back() != "amx") GTEST_SKIP() << "needs AMX";
  const auto draw_call = [](int seed) { return HostCall({1, 70, 70, 2}, nullptr, 24, seeded_pick(seed)); };
  int seed = 0;
  while (draw_call(seed).call.q.dtype != SPANATTN_BFLOAT16) ++seed;
  HostCall call = draw_call(seed);
  call.call.threads = 1;
  const auto results_under = [&](const cpu::tmm::Config& callers) {
    cpu::tmm::configure(callers);
    run_both_passes(call);
    cpu::tmm::Config after{};
    cpu::tmm::read_config(after);
    EXPECT_EQ(std::memcmp(&after, &callers, sizeof(after)), 0);
    return call.take_results();
  };
  const std::vector configured = results_under({.palette = 1, .row_bytes = {8, 12}, .rows = {3, 5}});
  EXPECT_TRUE(results_under({}) == configured);
}
#endif

TEST(Cpu, RefusesAnUnknownLevelBeforeWriting) {
  const HostCall call({1, 5, 5, 1}, nullptr, 8, seeded_pick(1));
  const std::vector before = call.take_results();
  setenv(kLevelVariable, "avx1024", 1);
  EXPECT_EQ(call.forward(), SPANATTN_BAD_VALUE);
  EXPECT_THAT(spanattn_last_error(), ::testing::HasSubstr("SPANATTN_CPU_LEVEL is \"avx1024\""));
  unsetenv(kLevelVariable);
  EXPECT_TRUE(call.take_results() == before);
}

// Two sequences with a token each to come, in three pages of two slots. Heads have one pair.
class Cache : public ::testing::Test {
 protected:
  static spanattn_tensor floats(std::span<float> values, int64_t rows, int64_t tokens) {
    return tensor(values.data(), SPANATTN_FLOAT32, {rows, tokens, 1, 2});
  }

  spanattn_appending step() {
    spanattn_appending call = appending(floats(keys_, 3, 2), floats(values_, 3, 2), floats(token_, 2, 1),
                                        floats(token_, 2, 1), tensor(lengths_.data(), SPANATTN_INT32, {2}));
    call.page_table = tensor(table_.data(), SPANATTN_INT32, {2, 2});
    return call;
  }

  std::array<float, 12> keys_{};
  std::array<float, 12> values_{0, 0, 0, 0, 0, 0, 0, 0, 4, 5, 7, 8};
  std::array<float, 4> token_{1, 2, 3, 4};
  std::array<int32_t, 4> table_{2, 0, 1, -1};
  std::array<int32_t, 2> lengths_{2, 0};
};

TEST_F(Cache, AppendsAndAttends) {
  std::array<int64_t, 2> new_lengths{};
  spanattn_appending appended = step();
  appended.new_lengths = tensor(new_lengths.data(), SPANATTN_INT64, {2});
  check_append(appended);
  append(appended);

  std::array<float, 4> q{};
  std::array<float, 4> out{};
  spanattn_mask lengths = mask();
  lengths.k_lens = appended.new_lengths;
  spanattn_call attention = call(floats(q, 2, 1), appended.k_cache, appended.v_cache, &lengths);
  attention.page_table = appended.page_table;
  attention.out = floats(out, 2, 1);
  check_pages(attention);
  check(run(attention));
  EXPECT_THAT(out, ::testing::Pointwise(::testing::FloatEq(), {4, 5, 3, 4}));
}

TEST_F(Cache, TurnsQueriesInPlace) {
  std::array<float, 3> cos{1, 0, 0};
  std::array<float, 3> sin{0, 0, 1};
  std::array<float, 4> q{5, 6, 7, 8};
  spanattn_appending call = step();
  call.rotary_cos = tensor(cos.data(), SPANATTN_FLOAT32, {3, 1});
  call.rotary_sin = tensor(sin.data(), SPANATTN_FLOAT32, {3, 1});
  call.q = call.rotated_q = floats(q, 2, 1);
  append(call);
  EXPECT_THAT(q, ::testing::ElementsAre(-6, 5, 7, 8));
  EXPECT_THAT(keys_, ::testing::ElementsAre(-2, 1, 0, 0, 3, 4, 0, 0, 0, 0, 0, 0));
}

TEST_F(Cache, RefusesToOverwriteTheLengthsThatItReads) {
  spanattn_appending call = step();
  call.new_lengths = call.lengths;
  EXPECT_EQ(spanattn_append(&call), SPANATTN_BAD_VALUE);
  EXPECT_THAT(spanattn_last_error(), ::testing::HasSubstr("new_lengths is lengths itself"));
}

TEST_F(Cache, IsForwardOnlyAndNeverAPart) {
  spanattn_call attention = call(floats(token_, 2, 1), floats(keys_, 3, 2), floats(values_, 3, 2));
  attention.page_table = step().page_table;
  const spanattn_part part{sizeof(part), 0, 0, 0, 1, 4, 1};
  attention.part = &part;
  EXPECT_EQ(run(attention), SPANATTN_BAD_VALUE);
  EXPECT_THAT(spanattn_last_error(), ::testing::HasSubstr("cannot be a part"));

  const spanattn_gradients gradients{sizeof(gradients)};
  attention.part = nullptr;
  attention.gradients = &gradients;
  EXPECT_EQ(run(attention), SPANATTN_BAD_VALUE);
  EXPECT_THAT(spanattn_last_error(), ::testing::HasSubstr("no backward pass"));
}

}  // namespace
}  // namespace spanattn::testing

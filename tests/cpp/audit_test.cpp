// What a GPU does about bad values, by its own functions, with its threads run one after another.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <spanattn/spanattn.hpp>

#include <cmath>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "api/append.hpp"
#include "api/call.hpp"
#include "api/faults.hpp"
#include "cpu/append.hpp"
#include "host_call.hpp"
#include "random_mask.hpp"

namespace spanattn::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Values = std::vector<int64_t>;

std::string message_of(const Fault& fault) {
  try {
    api::refuse(fault);
  } catch (const std::exception& failure) {
    return failure.what();
  }
  return "";
}

bool is_suspect(const Audit& audit, int threads) {
  bool found = false;
  for (int thread = 0; thread < threads; ++thread) found = audit.is_suspect(thread, threads) || found;
  return found;
}

// As the kernel does. Returns the recorded fault's message.
std::string run_audits(const spanattn_call& call) {
  constexpr int kThreads = 128;
  const Problem checked = api::check_call(&call);
  FaultRecord record;
  for (const Audit& audit : api::audits_of(checked).of_mask) {
    const bool found = is_suspect(audit, kThreads);
    for (const int threads : {1, 5, 1000}) EXPECT_EQ(is_suspect(audit, threads), found);
    for (int thread = 0; thread < kThreads && found; ++thread)
      audit.report(record, api::results_of(checked), thread, kThreads);
  }
  return message_of(record.fault);
}

class Audited : public ::testing::Test {
 protected:
  spanattn_tensor integers(Values values, std::initializer_list<int64_t> shape = {}) {
    Values& kept = integers_.emplace_back(std::move(values));
    return shape.size() > 0 ? tensor(kept.data(), SPANATTN_INT64, shape)
                            : tensor(kept.data(), SPANATTN_INT64, {std::ssize(kept)});
  }

  spanattn_tensor floats(int64_t batch, int64_t tokens, float value = 1) {
    return tensor(floats_.emplace_back(batch * tokens * 6, value).data(), SPANATTN_FLOAT32, {batch, tokens, 2, 3});
  }

  void set_shapes(int64_t batch, int64_t queries, int64_t key_batch, int64_t keys) {
    problem = call(floats(batch, queries), floats(key_batch, keys), floats(key_batch, keys), &layout);
    problem.out = floats(batch, queries);
    problem.lse = tensor(floats(batch, queries).data, SPANATTN_FLOAT32, {batch, queries, 2});
  }

  // A letter for each token: N if all its numbers are NaN, and a dot if none is.
  static std::string picture(const spanattn_tensor& tensor) {
    const auto* values = static_cast<const float*>(tensor.data);
    const int64_t width = tensor.strides[1];
    std::string text;
    for (int64_t token = 0; token < tensor.shape[0] * tensor.shape[1]; ++token, values += width) {
      if (token > 0 && token % tensor.shape[1] == 0) text += ' ';
      const int64_t count = std::count_if(values, values + width, [](float value) { return std::isnan(value); });
      text += count == width ? 'N' : count == 0 ? '.' : '?';
    }
    return text;
  }

  // The host refuses the call in the words that the GPU records.
  void expect_fault(const std::string& rows, const char* text) {
    const spanattn_status status = run(problem);
    const std::string refusal = status == SPANATTN_OK ? "" : spanattn_last_error();
    EXPECT_THAT(refusal, HasSubstr(text));
    EXPECT_EQ(refusal.empty(), *text == 0);
    EXPECT_EQ(run_audits(problem), refusal);
    EXPECT_EQ(picture(problem.out), rows);
    EXPECT_EQ(picture(problem.lse), rows);
  }

  void expect_packed_fault(const Values& q, const Values& k, const std::string& rows, const char* text) {
    set_shapes(1, 8, 1, 8);
    layout.cu_seqlens_q = integers(q);
    layout.cu_seqlens_k = integers(k);
    expect_fault(rows, text);
  }

  spanattn_mask layout = mask();
  spanattn_call problem{};

 private:
  std::deque<Values> integers_;
  std::deque<std::vector<float>> floats_;
};

TEST_F(Audited, OffsetsSpoilTheSequencesThatTheyChange) {
  expect_packed_fault({1, 3, 7}, {0, 0, 8}, "........", "");
  expect_packed_fault({0, 3, 9}, {0, 3, 8}, "...NNNNN", "cu_seqlens_q[2] is 9; it must lie between 0 and");
  expect_packed_fault({0, 3, 1}, {0, 3, 8}, "...NNNNN", "cu_seqlens_q[2] is 1 after 3");
  expect_packed_fault({0, 2, 1, 4, 7}, {0, 1, 2, 3, 4}, "..NN....", "cu_seqlens_q[2] is 1 after 2");
  expect_packed_fault({0, 2, 4, 6, 7}, {0, 2, -1, 6, 8}, "..NNNN..", "cu_seqlens_k[2] is -1");
  expect_packed_fault({0, 2, 4, 6, 8}, {0, 2, INT64_MAX, 6, 7}, "..NNNNNN", "is 9223372036854775807");
  layout.starts_at_zero = 1;
  expect_packed_fault({2, 5, 8}, {2, 5, 8}, "NNNNN...", "cu_seqlens_q[0] is 2; offsets must start at 0");
}

TEST_F(Audited, ALengthSpoilsItsBatchRow) {
  set_shapes(3, 2, 3, 4);
  layout.k_lens = integers({-3, 4, 5});
  expect_fault("NN .. NN", "k_lens[0] is -3");
}

TEST_F(Audited, AMaskThatIsValidatedNeedsNoAudit) {
  set_shapes(1, 2, 1, 4);
  layout.k_lens = integers({4});
  EXPECT_EQ(api::audits_of(api::check_call(&problem)).of_mask.size(), 1);
  layout.is_validated = 1;
  EXPECT_TRUE(api::audits_of(api::check_call(&problem)).of_mask.empty());
  layout.size = offsetof(spanattn_mask, starts_at_zero);  // the released header's, which ends before the flag
  EXPECT_EQ(api::audits_of(api::check_call(&problem)).of_mask.size(), 1);
}

TEST_F(Audited, ASpanOfAnyListSpoilsItsQueries) {
  const auto expect_span_fault = [&](Values q, Values k, int64_t kind, const char* rows, const char* text) {
    std::vector expression{
        terms::spans(integers(std::move(q), {1, 2}), integers(std::move(k), {1, 2}), integers({kind}))};
    for (int n = 0; n < Audit::kMostSpanLists; ++n) {
      expression.insert(expression.begin(), terms::spans(integers({0, 8}, {1, 2}), integers({0, 1}, {1, 2})));
      expression.push_back(terms::either());
    }
    layout = mask(expression);
    set_shapes(1, 8, 1, 8);
    expect_fault(rows, text);
  };
  expect_span_fault({2, 4}, {0, 8}, 3, "........", "");
  expect_span_fault({2, 4}, {0, 8}, 4, "..NN....", "kinds[0] is 4");
  expect_span_fault({2, 4}, {0, 9}, 0, "..NN....", "k_ranges[0] is [0, 9)");
  expect_span_fault({5, 3}, {0, 8}, 0, "...NN...", "q_ranges[0] is [5, 3)");
  expect_span_fault({9, 12}, {0, 8}, 0, "NNNNNNNN", "q_ranges[0] is [9, 12)");
}

TEST_F(Audited, APartSpoilsItsOwnTokensInBothPasses) {
  const spanattn_part part{sizeof(part), 2, 5, 0, 10, 12, 2};
  set_shapes(1, 6, 1, 4);
  problem.part = &part;
  layout.cu_seqlens_q = integers({0, 4, 11});
  layout.cu_seqlens_k = integers({0, 8, 12});
  expect_fault("..NNNN", "cu_seqlens_q[2] is 11");

  const spanattn_gradients gradients{
      .size = sizeof(gradients), .dout = floats(1, 6), .dq = floats(1, 6), .dk = floats(1, 4), .dv = floats(1, 4)};
  problem.gradients = &gradients;
  EXPECT_THAT(run_audits(problem), HasSubstr("cu_seqlens_q[2] is 11"));
  EXPECT_THAT((std::array{picture(gradients.dq), picture(gradients.dk), picture(gradients.dv)}),
              ElementsAre("..NNNN", "...N", "...N"));
}

TEST_F(Audited, OnlyAPageInUseIsAtFault) {
  const auto expect_page_fault = [&](Values lengths, Values first_slots, const char* rows, const char* text) {
    set_shapes(2, 1, 5, 4);
    problem.page_table = integers({0, 1, 99, -1, 3, 4}, {2, 3});
    problem.first_slots = integers(std::move(first_slots));
    layout.k_lens = integers(std::move(lengths));
    expect_fault(rows, text);
  };
  expect_page_fault({8, 8}, {0, 4}, ". .", "");
  expect_page_fault({9, 0}, {0, 0}, "N .", "page_table[0, 2] is 99");
  expect_page_fault({8, 1}, {0, 3}, ". N", "page_table[1, 0] is -1");
  expect_page_fault({8, 9}, {0, 4}, ". N", "sequence 1 needs 9 slots");
  expect_page_fault({0, 0}, {-1, 4}, "N .", "first_slots[0] is -1");
  const std::array window{terms::band(-3, 0)};
  layout = mask(window);
  expect_page_fault({8, 8}, {0, 0}, ". .", "");
  expect_page_fault({8, 7}, {0, 0}, ". N", "page_table[1, 0] is -1");
}

TEST_F(Audited, APageIsFoundInAnyColumnOfAnyPackedSequence) {
  constexpr int kColumns = 70;
  for (int entry = 0; entry < 3 * kColumns; ++entry) {
    Values table(size_t{3} * kColumns);
    table[entry] = int64_t{1} << 32;
    set_shapes(1, 3, 1, 1);
    problem.page_table = integers(table, {3, kColumns});
    layout.cu_seqlens_q = integers({0, 1, 2, 3});
    layout.cu_seqlens_k = integers({0, 70, 140, 210});
    expect_fault(std::string("...").replace(entry / kColumns, 1, "N"), "is 4294967296 and is in use");
  }
}

TEST(Audit, SuspectsExactlyTheMasksThatTheHostRefuses) {
  int refused = 0;
  for (int seed = 0; seed < 600; ++seed) {
    const RandomMask mask(seed, {.leaves = seed / 3 % 3,
                                 .max_spans = 2,
                                 .with_garbage = seed % 2 == 0,
                                 .layout = static_cast<Recipe::Layout>(seed % 3)});
    std::minstd_rand random(seed);
    const HostCall host(mask.extent(), mask.mask(), 2,
                        [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); });
    const bool is_refused = spanattn_check_mask(mask.mask(), mask.extent()) != SPANATTN_OK;
    EXPECT_EQ(run_audits(host.call), is_refused ? spanattn_last_error() : "") << seed;
    refused += is_refused ? 1 : 0;
  }
  EXPECT_GT(refused, 100);
}

class AuditedAppend : public Audited {
 protected:
  AuditedAppend() {
    step.page_table = integers({0, 1, 2, -1}, {2, 2});
    step.new_lengths = integers({0, 0});
  }

  // Tokens are NaN, so that the cache shows where they went.
  void expect_append(const char* text, const char* slots, const Values& new_lengths) {
    EXPECT_EQ(spanattn_append(&step), SPANATTN_BAD_VALUE);
    const std::string refusal = spanattn_last_error();
    EXPECT_THAT(refusal, HasSubstr(text));
    EXPECT_EQ(picture(step.v_cache), "... ... ...");

    FaultRecord record;
    Appending appending = api::appending_of(&step);
    appending.record = &record;
    cpu::append_on_host(appending, 1);
    EXPECT_EQ(message_of(record.fault), refusal);
    EXPECT_EQ(picture(step.v_cache), slots);
    const auto* written = static_cast<const int64_t*>(step.new_lengths.data);
    EXPECT_EQ(Values(written, written + 2), new_lengths);
  }

  spanattn_appending step = appending(floats(3, 3), floats(3, 3), floats(2, 2), floats(2, 2, NAN), integers({0, 0}));
};

TEST_F(AuditedAppend, PastTheCapacityGivesALengthPastIt) {
  step.lengths = integers({5, 0});
  expect_append("sequence 0 needs 7 slots", "... ..N NN.", {7, 2});
}

TEST_F(AuditedAppend, ToAMissingPageGivesALengthThatUsesIt) {
  step.lengths = integers({0, 2});
  expect_append("page_table[1, 1] is -1", "NN. ... ..N", {2, 4});
}

TEST_F(AuditedAppend, KeepsANegativeLength) {
  step.lengths = integers({-1, 1});
  expect_append("lengths[0] is -1", "... ... .NN", {-1, 3});
}

TEST_F(AuditedAppend, UnderBadOffsetsGivesNoLength) {
  step.k = floats(1, 2);
  step.v = floats(1, 2, NAN);
  step.cu_seqlens = integers({0, 1, 5});
  expect_append("cu_seqlens[2] is 5", "N.. ... N..", {-1, -1});
}

TEST_F(AuditedAppend, PastTheRotaryTablesTurnsKeysAndQueriesIntoNan) {
  step.rotary_cos = step.rotary_sin = tensor(floats(1, 1).data, SPANATTN_FLOAT32, {2, 1});
  step.q = floats(2, 2);
  step.rotated_q = floats(2, 2);
  step.lengths = integers({0, 1});
  expect_append("lengths[1] is 1 and 2 tokens turn", "NN. ... .NN", {2, 3});
  EXPECT_EQ(picture(step.k_cache), "... ... ..?");
  EXPECT_EQ(picture(step.rotated_q), ".. .?");
}

}  // namespace
}  // namespace spanattn::testing

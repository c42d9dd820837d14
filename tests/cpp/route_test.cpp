// Routes for devices that the machine need not have. No tensor here has memory behind it.
#include "route/route.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <iterator>
#include <numeric>
#include <set>
#include <vector>

#include "api/call.hpp"
#include "api/option_table.hpp"
#include "plan/equal_jobs.hpp"
#include "route/backends.hpp"
#include "route/needs.hpp"
#include "route/table.hpp"

namespace spanattn::route {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;

constexpr DeviceInfo gpu(int capability, int processors, int block_kib) {
  return {.device = {SPANATTN_CUDA, 0},
          .runtime_version = 13000,
          .driver_version = 13000,
          .capability = capability,
          .processors = processors,
          .block_shared_bytes = block_kib * 1024,
          .processor_shared_bytes = (block_kib + 1) * 1024};
}

constexpr DeviceInfo kT4 = gpu(75, 40, 64);
constexpr DeviceInfo kA100 = gpu(80, 108, 163);
constexpr DeviceInfo kRtx3090 = gpu(86, 82, 99);
constexpr DeviceInfo kRtx4090 = gpu(89, 128, 99);
constexpr DeviceInfo kH100 = gpu(90, 132, 227);
constexpr DeviceInfo kB200 = gpu(100, 148, 227);
constexpr DeviceInfo kRtx5090 = gpu(120, 170, 99);
constexpr DeviceInfo kRadeon{.device = {SPANATTN_OTHER_DEVICE, 0}, .runtime_version = 13000};
constexpr int64_t kEveryBackend = -1;
constexpr DeviceInfo kHost{.device = {SPANATTN_HOST, 0}, .runtime_version = 13000};

constexpr DeviceInfo without_a_driver_for(int runtime, int driver) {
  return {.device = {SPANATTN_CUDA, 0}, .runtime_version = runtime, .driver_version = driver, .driver_error = "no GPU"};
}

enum class Mask : uint8_t { kNone, kCausal, kBlocks, kAdditive, kIndices };

struct Request {
  int backend = SPANATTN_AUTO;
  int dtype = SPANATTN_BFLOAT16;
  int64_t queries = 4096;
  int64_t keys = 4096;
  int64_t head_size = 128;
  Mask mask = Mask::kCausal;
  double softcap = 0;
  bool is_paged = false;
  bool is_backward = false;
  int precision = SPANATTN_FULL;
  int64_t value_size = head_size;
  bool has_own_values = false;  // or they begin where the keys do
  bool is_e4m3 = false;
  int64_t allowed_backends = 0;
  int64_t rows = 1;  // of the batch, without pages or lists
  int32_t spare_processors = 0;
  int64_t key_heads = 8;
  double dropout_p = 0;
  bool has_alibi = false;
  bool has_sinks = false;
  bool is_deterministic = false;
  bool keeps_merged_lse = false;  // for gradients, as chunks and rings do
};

spanattn_tensor described(spanattn_device device, int dtype, const std::vector<int64_t>& shape) {
  alignas(256) static std::array<char, 256> addresses;
  spanattn_tensor tensor{
      .data = addresses.data(), .dtype = dtype, .rank = static_cast<int>(shape.size()), .device = device};
  std::ranges::copy(shape, tensor.shape);
  std::exclusive_scan(shape.rbegin(), shape.rend(), std::reverse_iterator(tensor.strides + tensor.rank), int64_t{1},
                      std::multiplies());
  return tensor;
}

// With 32 query heads.
Problem problem_of(const Request& request, const DeviceInfo& info) {
  const auto tensor = [&](int dtype, const std::vector<int64_t>& shape) {
    return described(info.device, dtype, shape);
  };
  spanattn_term term{.size = sizeof(term), .kind = SPANATTN_BAND, .lower = INT64_MIN};
  if (request.mask == Mask::kBlocks) {
    term = {.size = sizeof(term),
            .kind = SPANATTN_BLOCKS,
            .block_queries = 128,
            .block_keys = 128,
            .map = tensor(SPANATTN_BOOL, {ceil_div<int64_t>(request.queries, 128), request.keys / 128})};
  } else if (request.mask == Mask::kAdditive) {
    term = {
        .size = sizeof(term), .kind = SPANATTN_DENSE, .map = tensor(request.dtype, {request.queries, request.keys})};
  } else if (request.mask == Mask::kIndices) {
    term = {
        .size = sizeof(term), .kind = SPANATTN_INDICES, .map = tensor(SPANATTN_INT32, {1, request.queries, 1, 512})};
  }
  const spanattn_mask mask{.size = sizeof(mask), .term_count = request.mask == Mask::kNone ? 0 : 1, .terms = &term};
  const spanattn_tensor q = tensor(request.dtype, {request.rows, request.queries, 32, request.head_size});
  const int64_t pages = request.is_paged ? request.keys / 16 : 1;
  const spanattn_tensor k = tensor(request.is_e4m3 ? SPANATTN_FLOAT8_E4M3FN : request.dtype,
                                   {pages * request.rows, request.keys / pages, request.key_heads, request.head_size});
  spanattn_tensor v = k;
  v.shape[3] = request.value_size;
  if (request.has_own_values) v.data = static_cast<char*>(k.data) + 128;
  const spanattn_tensor out = tensor(request.dtype, {request.rows, request.queries, 32, request.value_size});
  const spanattn_gradients gradients{.size = sizeof(gradients), .dout = out, .dq = q, .dk = k, .dv = v};
  spanattn_call call{.size = sizeof(call),
                     .backend = request.backend,
                     .q = q,
                     .k = k,
                     .v = v,
                     .out = out,
                     .lse = tensor(request.dtype == SPANATTN_FLOAT64 ? SPANATTN_FLOAT64 : SPANATTN_FLOAT32,
                                   {request.rows, request.queries, 32}),
                     .mask = &mask,
                     .gradients = request.is_backward ? &gradients : nullptr,
                     .softcap = request.softcap,
                     .spare_processors = request.spare_processors,
                     .page_table = request.is_paged ? tensor(SPANATTN_INT32, {1, pages}) : spanattn_tensor{},
                     .precision = request.precision,
                     .allowed_backends = request.allowed_backends};
  call.dropout_p = request.dropout_p;
  call.deterministic = request.is_deterministic ? 1 : 0;
  if (request.has_alibi) call.alibi_slopes = tensor(SPANATTN_FLOAT32, {32});
  if (request.has_sinks) call.sinks = tensor(SPANATTN_FLOAT32, {32});
  if (request.keeps_merged_lse) call.weight_excess = call.lse_residual = call.lse;
  return api::check_call(&call);
}

Route route_of(const Request& request, const DeviceInfo& info) { return route(problem_of(request, info), info); }

std::string reason_of(const Request& request, const DeviceInfo& info) {
  const Problem problem = problem_of(request, info);
  return reason_for(route(problem, info), problem, info);
}

std::vector<const Kernel*> launched_by(const Route& route) {
  std::vector kernels{route.lean, route.general, route.decoder, route.short_kernel};
  std::erase(kernels, nullptr);
  return kernels;
}

std::string kernels_of(const Request& request, const DeviceInfo& info) {
  std::string names;
  for (const Kernel* kernel : launched_by(route_of(request, info)))
    names += join(names.empty() ? "" : " ", kernel->name);
  return names;
}

std::vector<Request> every_kind_of_request() {
  std::vector<Request> requests;
  for (const int head_size : {1, 64, 72, 128, 136, 256}) {
    for (const Mask mask : {Mask::kNone, Mask::kCausal, Mask::kBlocks, Mask::kAdditive}) {
      for (const int queries : {1, 4096}) {
        for (const double softcap : {0, 30}) {
          const Request request{.queries = queries, .head_size = head_size, .mask = mask, .softcap = softcap};
          requests.insert(requests.end(), 4, request);
          requests.end()[-1].is_backward = true;
          requests.end()[-2].is_paged = true;
          requests.end()[-3].precision = SPANATTN_8BIT;
        }
      }
    }
  }
  for (const int queries : {1, 4096}) {
    for (const Mask mask : {Mask::kCausal, Mask::kBlocks, Mask::kIndices}) {
      for (const int head_size : {64, 128, 256})
        requests.push_back({.queries = queries, .head_size = head_size, .mask = mask, .is_e4m3 = true});
      requests.push_back({.queries = queries, .head_size = 576, .mask = mask, .is_paged = true, .value_size = 512});
      requests.push_back({.queries = queries, .head_size = 512, .mask = mask, .has_own_values = true});
    }
    for (const int head_size : {64, 128, 256}) {
      for (const bool is_backward : {false, true})
        requests.push_back(
            {.queries = queries, .head_size = head_size, .mask = Mask::kIndices, .is_backward = is_backward});
    }
  }
  for (const int head_size : {64, 128}) {
    for (const bool is_backward : {false, true})
      requests.push_back({.queries = 16, .keys = 16, .head_size = head_size, .is_backward = is_backward, .rows = 64});
    for (const bool is_backward : {false, true})
      requests.push_back({.head_size = head_size, .is_backward = is_backward, .dropout_p = 0.1});
    requests.push_back({.head_size = head_size, .has_alibi = true});
  }
  requests.push_back({.head_size = 256, .is_backward = true, .dropout_p = 0.1});
  return requests;
}

TEST(Route, EachGpuGetsTheTilesThatItHasRoomFor) {
  EXPECT_EQ(kernels_of({}, kH100), "sm90::kHead128");
  EXPECT_EQ(kernels_of({.is_backward = true}, kH100), "sm90::kBackward128");
  for (const DeviceInfo& info : {kA100, kB200}) {
    EXPECT_EQ(kernels_of({}, info), "sm80::kForward128Large");
    EXPECT_EQ(kernels_of({.is_backward = true}, info), "sm80::kBackward128Large");
  }
  for (const DeviceInfo& info : {kRtx4090, kRtx5090}) {
    EXPECT_EQ(kernels_of({}, info), "sm80::kForward128");
    EXPECT_EQ(kernels_of({.is_backward = true}, info), "sm80::kBackward128");
  }
}

TEST(Route, HeadsUpTo96AreNotFilledTo128WhereTheyNeedNotBe) {
  EXPECT_EQ(kernels_of({.head_size = 72, .mask = Mask::kNone}, kH100), "sm90::kHead96");
  EXPECT_EQ(kernels_of({.head_size = 96, .is_backward = true}, kH100), "sm90::kBackward96");
  EXPECT_EQ(kernels_of({.head_size = 80}, kA100), "sm80::kForward96Large");
  EXPECT_EQ(kernels_of({.head_size = 80}, kRtx4090), "sm80::kForward96");
  EXPECT_EQ(kernels_of({.head_size = 80, .is_backward = true}, kA100), "sm80::kBackward96Large");
  EXPECT_EQ(kernels_of({.head_size = 80, .is_backward = true}, kRtx4090), "sm80::kBackward128");
  EXPECT_EQ(kernels_of({.head_size = 80, .value_size = 104}, kH100), "sm90::kHead128");
  EXPECT_EQ(route_of({.queries = 64, .head_size = 96}, kH100).sharing.packed.count, 2);
}

TEST(Route, HeadsOf96PairAndPackAsThoseOf128InTheirKernels) {
  EXPECT_EQ(kernels_of({.head_size = 80, .mask = Mask::kNone, .precision = SPANATTN_8BIT}, kH100),
            "sm90::kEightBit128Paired");
  EXPECT_EQ(kernels_of({.queries = 576, .head_size = 96}, kH100), "sm90::kHead96");
  EXPECT_EQ(route_of({.queries = 576, .head_size = 96, .softcap = 30}, kH100).sharing.packed.count, 2);
  EXPECT_EQ(route_of({.queries = 576, .head_size = 96}, kA100).sharing.packed.count, 2);
}

TEST(Route, TheKernelsOfAnAdditiveMaskShareTheirSumsOfDq) {
  EXPECT_EQ(kernels_of({.head_size = 96, .mask = Mask::kAdditive, .is_backward = true}, kH100),
            "sm90::kBackward128 sm90::kBackward128General");
}

TEST(Route, TheMaskAndOptionsChooseAmongKernels) {
  EXPECT_EQ(kernels_of({.mask = Mask::kNone}, kH100), "sm90::kHead128Paired");
  EXPECT_EQ(kernels_of({.mask = Mask::kBlocks}, kH100), "sm90::kHead128Sparse");
  EXPECT_EQ(kernels_of({.has_sinks = true}, kH100), "sm90::kHead128");
  EXPECT_EQ(kernels_of({.softcap = 30, .has_sinks = true}, kH100), "sm90::kHead128OnlySoftcap");
  EXPECT_EQ(kernels_of({.softcap = 30, .has_alibi = true}, kH100), "sm90::kHead128General");
  EXPECT_EQ(kernels_of({.head_size = 64, .softcap = 30}, kH100), "sm90::kHead64General");
  EXPECT_EQ(kernels_of({.mask = Mask::kBlocks, .softcap = 30}, kH100), "sm90::kHead128General");
  EXPECT_EQ(kernels_of({.mask = Mask::kAdditive}, kH100), "sm90::kHead128Sparse sm90::kHead128OnlyAddends");
  EXPECT_EQ(kernels_of({.mask = Mask::kAdditive, .softcap = 30}, kH100), "sm90::kHead128General");
  EXPECT_EQ(kernels_of({.is_backward = true, .dropout_p = 0.1}, kH100), "sm90::kBackward128OnlyDropout");
  EXPECT_EQ(kernels_of({.queries = 1}, kH100), "sm80::kDecode128");
  EXPECT_EQ(kernels_of({.queries = 1, .mask = Mask::kBlocks}, kH100), "sm90::kHead128Sparse");
}

TEST(Route, ManyShortSequencesHaveTheirOwnKernelsAndNoFloat32Dq) {
  EXPECT_THAT(kernels_of({.queries = 32, .keys = 20, .rows = 64}, kH100), EndsWith("kShortForward128"));
  const Route backward = route_of({.queries = 32, .keys = 20, .is_backward = true, .rows = 64}, kH100);
  EXPECT_TRUE(backward.is_all_short);
  EXPECT_LT(backward.workspace_bytes, 1024U);
  for (const Request& request :
       {Request{.queries = 33, .keys = 20, .rows = 64}, Request{.queries = 16, .keys = 16, .rows = 2},
        Request{.queries = 16, .keys = 16, .softcap = 30, .rows = 64}})
    EXPECT_EQ(route_of(request, kH100).short_kernel, nullptr);
}

TEST(Route, BackwardPassesOfSeveralWavesListTheirJobs) {
  const WorkSharing listing = route_of({.mask = Mask::kNone, .is_backward = true, .rows = 4}, kH100).sharing;
  EXPECT_GE(listing.listed_jobs, 4 * listing.last_wave.cut(static_cast<int>(listing.most_tickets)).tickets);
  EXPECT_EQ(route_of({.is_backward = true}, kH100).sharing.listed_jobs, 0);
  EXPECT_EQ(route_of({.is_backward = true, .rows = 4}, kA100).sharing.listed_jobs, 0);
}

TEST(Route, ASequenceInLockstepGoesOneKeyHeadAtATimeUntilTheLastWaves) {
  const Problem problem = problem_of({.queries = 1024, .keys = 1024, .is_backward = true, .rows = 16}, kH100);
  const WorkSharing sharing = route(problem, kH100).sharing;
  const plan::Plan plan(problem.geometry, sharing.tile, nullptr);
  const auto item = [&](int ticket) { return sharing.order.around(plan, ticket).item(plan, ticket); };
  ASSERT_EQ(sharing.listed_jobs, 16 * 8 * 8);
  for (int ticket = 0; ticket < 64; ++ticket) {
    EXPECT_EQ(std::pair(item(ticket).head, item(ticket).ordinal), std::pair(ticket / 8 * 4, ticket % 8));
    EXPECT_EQ(item(15 * 64 + ticket).ordinal, ticket / 8);
    EXPECT_EQ(sharing.order.sweep_of(item(ticket), sharing.tile), -1);
  }
}

int legs_of(Request request, const DeviceInfo& info = kH100) {
  request.is_backward = true;
  return route_of(request, info).sharing.relay_legs;
}

TEST(Route, AKeyHeadsTicketsAreSplitWhereTheyAreFewOrWouldOutgrowTheCache) {
  EXPECT_EQ(legs_of({.queries = 8192, .keys = 8192, .key_heads = 1}), 4);
  EXPECT_EQ(legs_of({.queries = 8192, .keys = 8192, .key_heads = 1}, kA100), 4);
  EXPECT_EQ(legs_of({.mask = Mask::kNone}, kA100), 2);  // which cannot cut its last wave
  EXPECT_EQ(legs_of({.mask = Mask::kBlocks, .rows = 8}), 2);
  EXPECT_EQ(legs_of({.rows = 8, .key_heads = 4}), 2);
  for (const Request& request : {Request{}, Request{.rows = 8}, Request{.key_heads = 32},
                                 Request{.mask = Mask::kNone, .key_heads = 1},  // whose last wave is cut instead
                                 Request{.queries = 256, .keys = 256, .key_heads = 1}})
    EXPECT_EQ(legs_of(request), 1);
  EXPECT_EQ(route_of({.key_heads = 1}, kH100).sharing.relay_legs, 1);
}

TEST(Route, ADeterministicRelayFollowsFromTheHeadsAlone) {
  for (const int tokens : {16, 1024, 65536}) {
    for (const int rows : {1, 64})
      EXPECT_EQ(legs_of({.queries = tokens, .keys = tokens, .rows = rows, .key_heads = 4, .is_deterministic = true}),
                4);
  }
}

// Otherwise every block could be waiting for a ticket that none has taken.
TEST(Route, ALegComesAfterTheOneThatItWaitsFor) {
  for (const Request& request :
       {Request{.is_backward = true, .key_heads = 1}, Request{.is_backward = true, .rows = 8, .key_heads = 4},
        Request{.queries = 1000, .keys = 1000, .is_backward = true, .rows = 3, .key_heads = 1},
        Request{.is_backward = true, .rows = 5, .key_heads = 2, .is_deterministic = true}}) {
    const Problem problem = problem_of(request, kH100);
    const WorkSharing sharing = route(problem, kH100).sharing;
    ASSERT_GT(sharing.relay_legs, 1);
    EXPECT_TRUE(sharing.counts_tickets && !sharing.deals_first_tickets);
    const plan::Plan plan(problem.geometry, sharing.tile, nullptr);
    const auto group = static_cast<int>(32 / request.key_heads);
    std::vector<int> legs_run(sharing.plan_rows * request.key_heads);
    for (int ticket = 0; ticket < sharing.most_tickets; ++ticket) {
      const plan::WorkItem item = sharing.order.around(plan, ticket).item(plan, ticket);
      ASSERT_EQ(legs_run.at(item.row * request.key_heads + item.head / group)++,
                item.head % group / sharing.order.heads_per_ticket);
    }
  }
}

TEST(Route, AFewSequencesOfAWaveEachSweepInTurnDownAndUp) {
  const Problem problem = problem_of({.is_backward = true, .rows = 2, .key_heads = 8}, gpu(90, 264, 227));
  const WorkSharing sharing = route(problem, gpu(90, 264, 227)).sharing;
  const plan::Plan plan(problem.geometry, sharing.tile, nullptr);
  ASSERT_EQ(sharing.most_tickets, 2 * 256);
  for (int ticket = 0; ticket < sharing.most_tickets; ++ticket)
    ASSERT_EQ(sharing.order.sweep_of(sharing.order.item(plan, ticket), sharing.tile), ticket < 256 ? -1 : 1);
}

TEST(Route, PassesRunBesideABackwardKernelOfManyUnitsThatHasTheWholeGpu) {
  const WorkSharing sharing = route_of({.is_backward = true, .rows = 4}, kH100).sharing;
  EXPECT_TRUE(sharing.side);
  EXPECT_GT(sharing.listed_jobs, 0);
  EXPECT_FALSE(sharing.deals_first_tickets || sharing.cuts_last_wave());
  EXPECT_FALSE(route_of({.is_backward = true, .rows = 4}, kA100).sharing.side);
  for (const Request& request :
       {Request{.rows = 4}, Request{.is_backward = true}, Request{.mask = Mask::kNone, .is_backward = true, .rows = 4},
        Request{.head_size = 256, .is_backward = true, .rows = 4},
        Request{.mask = Mask::kAdditive, .is_backward = true, .rows = 4},
        Request{.keys = 128, .is_backward = true, .rows = 100},
        Request{.is_backward = true, .rows = 4, .spare_processors = 4}})
    EXPECT_FALSE(route_of(request, kH100).sharing.side);
}

TEST(Route, ForwardPassesListOnlyManyShortUnequalJobs) {
  const WorkSharing listing = route_of({.queries = 1024, .keys = 1024, .rows = 16}, kH100).sharing;
  EXPECT_EQ(listing.listed_jobs, listing.most_tickets);
  for (const Request& request :
       {Request{.rows = 4}, Request{.rows = 16}, Request{.queries = 1024, .keys = 1024, .rows = 4},
        Request{.queries = 1024, .keys = 1024, .mask = Mask::kNone, .rows = 16},
        Request{.queries = 1024, .keys = 1024, .head_size = 8, .rows = 16}})
    EXPECT_EQ(route_of(request, kH100).sharing.listed_jobs, 0);
}

TEST(Route, EqualJobsAreThoseOfTheOrder) {
  const auto fields = [](const plan::WorkItem& item) {
    return std::array{
        item.sequence.batch,       item.sequence.index,     item.head,        item.ordinal,   item.row,
        item.region.queries.begin, item.region.queries.end, item.tiles.begin, item.tiles.end, item.tile_count};
  };
  std::set<std::pair<bool, bool>> kinds;
  for (const int64_t queries : {70, 128, 700, 2500}) {
    for (const int64_t keys : {0, 77, 512, 2047, 5000}) {
      for (const int64_t head_size : {64, 128, 256}) {
        const Problem problem = problem_of(
            {.queries = queries, .keys = keys, .head_size = head_size, .mask = Mask::kNone, .rows = 3}, kH100);
        const WorkSharing sharing = route(problem, kH100).sharing;
        const plan::Plan plan(problem.geometry, sharing.tile, nullptr);
        const plan::EqualJobs jobs(sharing.order, plan);
        for (int ticket = 0; ticket < sharing.most_tickets; ++ticket)
          ASSERT_EQ(fields(jobs.item(ticket)), fields(sharing.order.item(plan, ticket)));
        kinds.emplace(sharing.order.cached_keys > 0, sharing.packed.count > 1);
      }
    }
  }
  EXPECT_EQ(kinds.size(), 4U);
}

TEST(Route, OneTileOfKeysNeedsNoFloat32Dq) {
  constexpr size_t kSumBytes = size_t{4096} * 32 * 128 * sizeof(float);
  EXPECT_LT(route_of({.keys = 128, .is_backward = true}, kH100).workspace_bytes, kSumBytes / 16);
  EXPECT_LT(route_of({.keys = 64, .head_size = 256, .is_backward = true}, kH100).workspace_bytes, kSumBytes / 16);
  EXPECT_GT(route_of({.keys = 129, .is_backward = true}, kH100).workspace_bytes, kSumBytes);
}

TEST(Route, BesideTransfersNoTicketIsKeptForABlockThatMayStartLate) {
  for (const DeviceInfo& info : {kA100, kH100}) {
    for (const bool is_backward : {false, true}) {
      Request request{.mask = Mask::kNone, .is_backward = is_backward, .key_heads = 32};
      EXPECT_TRUE(route_of(request, info).sharing.deals_first_tickets);
      request.spare_processors = 4;
      const WorkSharing sharing = route_of(request, info).sharing;
      EXPECT_FALSE(sharing.deals_first_tickets);
      EXPECT_TRUE(sharing.counts_tickets);
    }
  }
}

TEST(Route, PagesGoToAKernelThatReadsThem) {
  EXPECT_EQ(kernels_of({.head_size = 64}, kA100), "sm80::kForward64Large");
  EXPECT_EQ(kernels_of({.head_size = 64, .is_paged = true}, kA100), "sm80::kForward64");
  EXPECT_EQ(kernels_of({.mask = Mask::kNone, .is_paged = true}, kH100), "sm90::kHead128");
}

TEST(Route, EightBitsRunOnlyWhereAllowedAndFaster) {
  const auto allowing = [](Request request, const DeviceInfo& info = kH100) {
    request.precision = SPANATTN_8BIT;
    return kernels_of(request, info);
  };
  EXPECT_EQ(allowing({}), "sm90::kEightBit128");
  EXPECT_EQ(allowing({.mask = Mask::kNone}), "sm90::kEightBit128Paired");
  EXPECT_EQ(allowing({.head_size = 40, .mask = Mask::kBlocks}), "sm90::kEightBit64");
  EXPECT_EQ(allowing({.backend = SPANATTN_SM90, .queries = 128, .keys = 128}), "sm90::kEightBit128");
  for (const Request& request :
       {Request{.keys = 512}, Request{.queries = 1}, Request{.head_size = 256}, Request{.head_size = 100},
        Request{.softcap = 30}, Request{.is_paged = true}, Request{.mask = Mask::kAdditive}})
    EXPECT_EQ(allowing(request), kernels_of(request, kH100));
  EXPECT_EQ(allowing({}, kHost), "cpu::forward");
  EXPECT_THROW(allowing({.is_backward = true}), Failure);
}

TEST(Route, EightBitsUseFp8WhereTheGpuHasIt) {
  const Request request{.precision = SPANATTN_8BIT};
  for (const DeviceInfo& info : {kRtx4090, kRtx5090, kB200}) EXPECT_EQ(kernels_of(request, info), "sm80::kFp8Head128");
  EXPECT_EQ(kernels_of(request, kA100), "sm80::kInt8Head128Large");
  EXPECT_EQ(kernels_of(request, kRtx3090), "sm80::kInt8Head128");
  EXPECT_EQ(route_of(request, kRtx4090).quantised_bytes, route_of(request, kH100).quantised_bytes);
  EXPECT_EQ(route_of(request, kA100).quantised_bytes, 0U);
}

TEST(Route, KeysThatAreQuantisedAlreadyServeAnyQueriesAndNeedNoRoom) {
  Problem problem = problem_of({.queries = 1, .precision = SPANATTN_8BIT}, kH100);
  problem.call.quantised = &problem;
  const Route chosen = route(problem, kH100);
  EXPECT_EQ(chosen.quantised_bytes, route_of({.precision = SPANATTN_8BIT}, kH100).quantised_bytes);
  EXPECT_LT(chosen.workspace_bytes, chosen.quantised_bytes / 4);
}

TEST(Route, EightBitsTakeLittleMoreThanHalfTheBytesOfKAndV) {
  constexpr size_t kBytes = size_t{2} * 2 * 4096 * 8 * 128;
  EXPECT_LT(route_of({.precision = SPANATTN_8BIT}, kH100).workspace_bytes, kBytes * 52 / 100);
}

TEST(Route, EveryGpuServesEveryKindOfCallWithKernelsThatFit) {
  for (const DeviceInfo& info : {kA100, kRtx3090, kRtx4090, kH100, kB200, kRtx5090}) {
    for (const Request& request : every_kind_of_request()) {
      const Route chosen = route_of(request, info);
      ASSERT_EQ(chosen.backend, info.capability == 90 ? SPANATTN_SM90 : SPANATTN_SM80);
      EXPECT_FALSE(chosen.is_fallback);
      for (const Kernel* kernel : launched_by(chosen)) {
        const int residents = kernel->has_mixed_rows ? 1 : kernel->residents;
        EXPECT_LE(residents * (kernel->shared_kib + 1) * 1024, info.processor_shared_bytes) << kernel->name;
      }
      if (chosen.main_kernel() == nullptr || request.mask == Mask::kIndices) continue;  // lists take no tickets
      const Kernel& kernel = *chosen.main_kernel();
      EXPECT_THAT(chosen.sharing.clusters * kernel.blocks,
                  AllOf(::testing::Ge(1), ::testing::Le(info.processors * kernel.residents)));
    }
  }
}

TEST(Route, SomeCallReachesEveryRowOfTheTable) {
  std::set<const Kernel*> reached;
  for (const DeviceInfo& info : {kA100, kRtx3090, kRtx4090, kH100, kHost, kT4}) {
    for (const Request& request : every_kind_of_request()) {
      Problem problem = problem_of(request, info);
      for (const int value_size : {problem.v.size, std::min(problem.v.size, 128)}) {
        problem.v.size = value_size;
        for (const Kernel* kernel : launched_by(route(problem, info))) reached.insert(kernel);
      }
    }
  }
  for (const int dtype : {SPANATTN_BFLOAT16, SPANATTN_FLOAT32}) {
    for (const bool is_backward : {false, true})
      reached.insert(
          route_of({.dtype = dtype, .is_backward = is_backward, .allowed_backends = kEveryBackend}, kRadeon).general);
  }
  for (const Kernel& kernel : kernels()) EXPECT_TRUE(reached.contains(&kernel)) << kernel.name;
}

TEST(Route, NoKernelClaimsWhatItsRowDoesNotName) {
  const Needs plain(problem_of({}, kH100));
  constexpr auto kNextFeature = static_cast<Feature>(31);
  for (const Kernel& kernel : kernels()) {
    Needs needs = plain;
    needs.pass = kernel.pass;
    needs.precision = kernel.precision;
    needs.head_size = kernel.head_size;
    needs.value_size = kernel.value_size;
    if (!kernel.key_sources.has(needs.key_source)) needs.key_source = KeySource::kListed;
    if (!kernel.dtypes.has(needs.dtype)) needs.dtype = SPANATTN_FLOAT32;
    if (!kernel.key_dtypes.has(needs.key_dtype)) needs.key_dtype = KeyDtype::kE4m3;
    ASSERT_TRUE(needs.are_met_by(kernel)) << kernel.name;
    std::array novel{needs, needs, needs, needs, needs};
    novel[0].features.add(kNextFeature);
    novel[1].dtype = SPANATTN_FLOAT8_E4M3FN + 1;
    novel[3].options.add("a later option");
    novel[4].key_dtype = static_cast<KeyDtype>(31);
    novel[2].key_source = static_cast<KeySource>(31);
    for (const Needs& each : novel) EXPECT_FALSE(each.are_met_by(kernel)) << kernel.name;
  }
}

// Or it would be given another back end's lse_parts.
TEST(Route, EveryBackwardKernelHasAForwardOneForAllThatItClaims) {
  for (const Kernel& backward : kernels_for(Pass::kBackward)) {
    Needs needs(problem_of({}, kH100));
    needs.head_size = backward.head_size;
    needs.value_size = backward.value_size;
    needs.features = backward.features - Features{Feature::kAddendGradient, Feature::kOrderedAddendGradient};
    needs.options = backward.options;
    if (!backward.key_sources.has(needs.key_source)) needs.key_source = KeySource::kListed;
    if (!backward.dtypes.has(needs.dtype)) needs.dtype = SPANATTN_FLOAT32;
    const auto serves = [&](const Kernel& forward) {
      return forward.backends.has_all(backward.backends) && needs.are_met_by(forward);
    };
    EXPECT_TRUE(std::ranges::any_of(kernels_for(Pass::kForward), serves)) << backward.name;
  }
}

TEST(Route, RowsClaimOnlyOptionsThatExist) {
  for (const Kernel& kernel : kernels()) EXPECT_TRUE(api::all_options().has_all(kernel.options)) << kernel.name;
}

TEST(Route, WideHeadsListsAndBytesHaveTheirOwnKernels) {
  const Request latent{.queries = 1, .head_size = 576, .is_paged = true, .value_size = 512};
  EXPECT_EQ(kernels_of(latent, kH100), "sm90::kLatent");
  EXPECT_EQ(kernels_of(latent, kRtx4090), "sm80::kLatent");
  EXPECT_EQ(kernels_of({.head_size = 512, .has_own_values = true}, kH100), "sm90::kLatentOwnValues");
  Request bytes = latent;
  bytes.is_e4m3 = true;
  EXPECT_EQ(kernels_of(bytes, kH100), "sm90::kLatentBytes");
  bytes.has_own_values = true;
  EXPECT_EQ(kernels_of(bytes, kH100), "sm90::kLatentOwnValues");
  EXPECT_EQ(kernels_of({.mask = Mask::kIndices}, kH100), "sm80::kListed128");
  EXPECT_EQ(kernels_of({.mask = Mask::kIndices, .is_backward = true}, kA100), "sm80::kListedBackward128");
  EXPECT_EQ(kernels_of({.queries = 1, .is_e4m3 = true}, kH100), "sm80::kE4m3Head128");
}

TEST(Route, AnUnclaimedDtypeHasNoBackEnd) {
  for (const DeviceInfo& info : {kH100, kHost}) {
    Problem problem = problem_of({}, info);
    problem.q.dtype = SPANATTN_INT8;
    const Route chosen = route(problem, info);
    EXPECT_EQ(chosen.backend, SPANATTN_AUTO);
    EXPECT_THAT(reason_for(chosen, problem, info), EndsWith("does not support int8"));
  }
}

TEST(Route, AFallbackSaysWhatTheFastestBackEndLacks) {
  EXPECT_EQ(reason_of({}, kA100), "it is the fastest on this device");
  EXPECT_EQ(reason_of({.dtype = SPANATTN_FLOAT32}, kH100), "sm90 does not support float32");
  EXPECT_EQ(reason_of({.head_size = 257, .is_backward = true}, kRtx4090),
            "sm80 does not support head size 257 in the backward pass");
  EXPECT_TRUE(route_of({.dtype = SPANATTN_FLOAT32}, kH100).is_fallback);
  EXPECT_FALSE(route_of({.backend = SPANATTN_PORTABLE}, kH100).is_fallback);
}

TEST(Route, TritonServesWhatOurCudaDoesNotReachWell) {
  const auto backend = [](Request request, const DeviceInfo& info) {
    request.allowed_backends = kEveryBackend;
    const Route chosen = route_of(request, info);
    EXPECT_FALSE(chosen.is_fallback);
    return chosen.backend;
  };
  EXPECT_EQ(backend({}, kRadeon), SPANATTN_TRITON);
  EXPECT_EQ(backend({.dtype = SPANATTN_FLOAT32}, kH100), SPANATTN_TRITON);
  EXPECT_EQ(backend({.head_size = 320, .is_backward = true}, kA100), SPANATTN_TRITON);
  EXPECT_EQ(backend({}, kB200), SPANATTN_TRITON);
  EXPECT_EQ(backend({.is_backward = true}, kB200), SPANATTN_TRITON);
  EXPECT_EQ(backend({.queries = 1}, kB200), SPANATTN_SM80);
  EXPECT_EQ(backend({.mask = Mask::kIndices}, kB200), SPANATTN_SM80);
  EXPECT_EQ(backend({.precision = SPANATTN_8BIT}, kB200), SPANATTN_SM80);
  EXPECT_EQ(backend({}, kRtx5090), SPANATTN_SM80);
  EXPECT_EQ(backend({}, kH100), SPANATTN_SM90);
  EXPECT_EQ(backend({}, kHost), SPANATTN_CPU);
}

std::vector<Request> forward_passes_of_training() {
  std::vector<Request> requests;
  for (const int head_size : {64, 256, 264, 512, 576}) {
    for (const auto& [queries, keys] : {std::pair{1, 4096}, {4096, 16}, {4096, 4096}}) {
      for (const Mask mask : {Mask::kNone, Mask::kCausal, Mask::kAdditive}) {
        requests.push_back({.queries = queries,
                            .keys = keys,
                            .head_size = head_size,
                            .mask = mask,
                            .value_size = std::min(head_size, 512),
                            .allowed_backends = kEveryBackend});
      }
    }
  }
  return requests;
}

// Only triton and portable can find a call's lse again, and neither can find a merged one.
TEST(Route, ABackwardPassReadsOnlyItsOwnBackEndsLse) {
  for (const DeviceInfo& info : {kA100, kRtx3090, kH100, kB200, kRtx5090, kRadeon, kHost}) {
    for (Request forward : forward_passes_of_training()) {
      Request backward = forward;
      backward.is_backward = true;
      const spanattn_backend reader = route_of(backward, info).backend;
      forward.keeps_merged_lse = reader == SPANATTN_TRITON || reader == SPANATTN_PORTABLE;
      EXPECT_EQ(route_of(forward, info).backend, reader)
          << info.capability << ": " << forward.queries << " x " << forward.keys << " x " << forward.head_size;
    }
  }
  EXPECT_EQ(reason_of({.head_size = 320, .keeps_merged_lse = true}, kH100),
            "sm90 does not support head size 320 in the backward pass");
}

TEST(Route, OnlyAllowedBackEndsAreChosen) {
  EXPECT_EQ(reason_of({.mask = Mask::kIndices, .allowed_backends = kEveryBackend}, kRadeon),
            "triton does not support masks.indices");
  EXPECT_EQ(route_of({}, kRadeon).backend, SPANATTN_PORTABLE);
  EXPECT_EQ(route_of({.allowed_backends = ~(1 << SPANATTN_SM80)}, kA100).backend, SPANATTN_TRITON);
  EXPECT_EQ(route_of({.allowed_backends = ~(1 << SPANATTN_TRITON)}, kB200).backend, SPANATTN_SM80);
  EXPECT_EQ(reason_of({.allowed_backends = 1 << SPANATTN_PORTABLE}, kH100), "sm80 is not among allowed_backends");
  EXPECT_TRUE(route_of({.allowed_backends = kEveryBackend}, without_a_driver_for(0, 0)).is_fallback);
}

TEST(Route, AForcedBackEndIsNeverReplaced) {
  EXPECT_EQ(kernels_of({.backend = SPANATTN_SM80}, kH100), "sm80::kForward128Large");
  EXPECT_EQ(route_of({.backend = SPANATTN_SM90}, kB200).backend, SPANATTN_AUTO);
  EXPECT_EQ(reason_of({.backend = SPANATTN_SM90}, kB200),
            "the forced backend sm90 cannot run on cuda:0: it needs compute capability 9.0, and this GPU has 10.0");
}

TEST(Route, AnUnusableGpuFallsBackWithTheCauseAndTheCure) {
  const auto reason = [](const DeviceInfo& info) {
    const Route chosen = route_of({}, info);
    EXPECT_EQ(chosen.backend, SPANATTN_PORTABLE);
    EXPECT_TRUE(chosen.is_fallback);
    std::string words = reason_of({}, info);
    EXPECT_LT(words.size(), sizeof(spanattn_dispatch::reason));
    return words;
  };
  EXPECT_THAT(reason(without_a_driver_for(13000, 12040)),
              AllOf(HasSubstr("supports CUDA 12.4"), HasSubstr("built with CUDA 13.0"),
                    EndsWith("update the driver, or build spanattn with an nvcc 12.x")));
  EXPECT_THAT(reason(without_a_driver_for(13000, 11080)), EndsWith("update the driver"));
  EXPECT_THAT(reason(without_a_driver_for(12080, 0)), EndsWith("install one that supports CUDA 12.8"));
  EXPECT_THAT(reason(without_a_driver_for(13000, 13000)), HasSubstr("says \"no GPU\"; check that nvidia-smi works"));
  EXPECT_THAT(reason(without_a_driver_for(0, 0)), HasSubstr("built without CUDA; put nvcc"));
  EXPECT_THAT(reason(kT4), HasSubstr("this GPU has 7.5; use an Ampere GPU"));
  EXPECT_THAT(old_driver_advice(12020, 12090), EndsWith("update the driver"));
}

TEST(Route, SizesFollowTheMaskAndThePass) {
  EXPECT_EQ(route_of({}, kH100).plan_bytes, 0U);
  EXPECT_GT(route_of({.mask = Mask::kBlocks}, kH100).plan_bytes, 0U);
  EXPECT_LE(route_of({}, kH100).workspace_bytes, 256U);
  constexpr size_t kDqBytes = sizeof(float) * 4096 * 32 * 128;
  EXPECT_THAT(route_of({.is_backward = true}, kH100).workspace_bytes,
              AllOf(::testing::Gt(kDqBytes), ::testing::Lt(kDqBytes + kDqBytes / 16)));
}

TEST(Route, TheManualsTableOfFeaturesIsTrue) {
  const auto serves = [](const Backend& backend, Request request) {
    request.backend = backend.id;
    const DeviceInfo& info = backend.id == SPANATTN_CPU ? kHost : kH100;
    const bool forward = route_of(request, info).backend == backend.id;
    request.is_backward = true;
    return forward && route_of(request, info).backend == backend.id;
  };
  const auto line = [](const char* title, const auto& cell) {
    std::string text = join("| ", title, " |");
    for (const Backend& backend : kBackends) text += join(" ", cell(backend), " |");
    return text + "\n";
  };
  const auto dtypes_line = [&](const char* title, int first, int second) {
    return line(title, [&](const Backend& backend) {
      return serves(backend, {.dtype = first}) && serves(backend, {.dtype = second}) ? "Yes" : "No";
    });
  };
  const auto largest_head_size = [&](bool is_backward) {
    return [is_backward](const Backend& backend) {
      constexpr int kBeyondAnyKernel = 1024;
      const DeviceInfo& info = backend.id == SPANATTN_CPU ? kHost : kH100;
      const auto takes = [&](int size) {
        const Request request{.backend = backend.id, .head_size = size, .is_backward = is_backward, .value_size = 8};
        return route_of(request, info).backend == backend.id;
      };
      int size = 0;
      while (size < kBeyondAnyKernel && takes(size + 8)) size += 8;
      return size == kBeyondAnyKernel ? "Any" : std::to_string(size);
    };
  };
  std::ifstream file(SPANATTN_DOCS "/backends.md");
  const std::string page(std::istreambuf_iterator<char>(file), {});
  EXPECT_THAT(page, HasSubstr(dtypes_line("bfloat16 and float16", SPANATTN_BFLOAT16, SPANATTN_FLOAT16) +
                              dtypes_line("float32", SPANATTN_FLOAT32, SPANATTN_FLOAT32) +
                              dtypes_line("float64", SPANATTN_FLOAT64, SPANATTN_FLOAT64) +
                              line("Largest head size", largest_head_size(false)) +
                              line("With gradients", largest_head_size(true))));
}

}  // namespace
}  // namespace spanattn::route

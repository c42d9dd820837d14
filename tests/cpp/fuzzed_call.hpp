// Calls of the C ABI with any shapes, strides, spans and lengths, whole, paged or as parts of larger ones; and appends
// with any lengths, pages and positions.
//
// Each view is true to its memory. A call must either be refused and write nothing, or write every result, the same on
// one thread as on three.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "api/append.hpp"
#include "api/call.hpp"
#include "api/faults.hpp"
#include "core/error.hpp"
#include "cpu/append.hpp"
#include "host_call.hpp"

namespace spanattn::testing {

inline void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It is not so that %s.\n", claim);
  std::abort();
}

class FuzzedMask {
 public:
  // Dense masks have the `own` extent of the call, which may be a part.
  FuzzedMask(spanattn_extent extent, spanattn_extent own, Pick pick)
      : extent_(extent), own_(own), pick_(std::move(pick)) {
    const int64_t layout = pick_(0, 3);
    if (layout == 1) {
      const int64_t offsets = pick_(0, 6);
      mask_.cu_seqlens_q = positions({offsets}, extent.queries);
      mask_.cu_seqlens_k = positions({offsets}, extent.keys);
    }
    if (layout == 2) mask_.q_lens = positions({extent.batch}, extent.queries);
    if (layout >= 2) mask_.k_lens = positions({extent.batch}, extent.keys);
    for (int64_t leaves = pick_(0, 5), operands = 0; leaves > 0 || operands > 1;) {
      const bool adds_leaf = leaves > 0 && (operands < 2 || pick_(0, 1) == 0);
      terms_.push_back(adds_leaf ? leaf() : terms::of_kind(pick_(0, 1) == 0 ? SPANATTN_AND : SPANATTN_OR));
      leaves -= adds_leaf ? 1 : 0;
      operands += adds_leaf ? 1 : -1;
    }
    if (rarely()) terms_.push_back({.size = sizeof(spanattn_term), .kind = static_cast<int32_t>(pick_(-1, 7))});
    // Usually unchecked, so that bad values are clamped as they are on a GPU.
    mask_.is_validated = pick_(0, 3) < 3 ? 1 : 0;
    mask_.terms = terms_.data();
    mask_.term_count = static_cast<int32_t>(terms_.size());
  }

  [[nodiscard]] const spanattn_mask* mask() const { return &mask_; }

  // Integers up to the limit, but for a few; rarely in another shape.
  spanattn_tensor positions(const Shape& shape, int64_t limit) {
    return filled(pick_(0, 1) == 0 ? SPANATTN_INT32 : SPANATTN_INT64, shape, [&] { return usually(0, limit); });
  }

 private:
  bool rarely() { return pick_(0, 31) == 31; }
  int64_t usually(int64_t lowest, int64_t highest) {
    return rarely() ? pick_(INT64_MIN, INT64_MAX) : pick_(lowest, highest);
  }

  template <class Next>
  spanattn_tensor filled(int dtype, Shape shape, const Next& next) {
    if (rarely()) shape.back() = pick_(0, 9);
    HostTensor& tensor = tensors_.emplace_back(dtype, shape, pick_, true);
    tensor.fill(next);
    return tensor.view();
  }

  // Runs of shown and of hidden cells, along some of the axes.
  spanattn_tensor map(int dtype, int64_t heads, int64_t rows, int64_t columns) {
    const auto or_one = [&](int64_t size) { return pick_(0, 1) == 0 ? 1 : size; };
    const Shape shape{or_one(extent_.batch), or_one(heads), rows, columns};
    int64_t cell = 0;
    return filled(dtype, shape, [&, run = pick_(1, 1 << pick_(0, 15))] { return cell++ / run % 3; });
  }

  spanattn_term of_a_function() {
    if (pick_(0, 1) == 0) return terms::documents(positions({extent_.batch, extent_.keys}, 1));
    spanattn_term term = terms::of_kind(SPANATTN_BITS);
    const auto regions = [](int64_t tokens) { return ceil_div<int64_t>(tokens, SPANATTN_BITS_REGION); };
    term.map = map(SPANATTN_INT32, extent_.heads, regions(extent_.queries), regions(extent_.keys));
    int64_t word = 0;
    term.records = filled(SPANATTN_INT32, {pick_(0, 2), 1024}, [&] { return word++ % 5 - 2; });
    return term;
  }

  spanattn_term leaf() {
    if (pick_(0, 5) == 5) return of_a_function();
    spanattn_term term = terms::of_kind(static_cast<spanattn_term_kind>(pick_(SPANATTN_BAND, SPANATTN_DENSE)));
    if (term.kind == SPANATTN_BAND) {
      term.lower = usually(-extent_.queries, 9);
      term.upper = usually(-9, extent_.keys);
      term.align = usually(0, 1);
    } else if (term.kind == SPANATTN_SPANS) {
      const int64_t count = pick_(0, 40);
      term.q_ranges = positions({count, 2}, extent_.queries);
      term.k_ranges = positions({count, 2}, extent_.keys);
      if (pick_(0, 1) == 1) term.kinds = positions({count}, 3);
    } else if (term.kind == SPANATTN_BLOCKS) {
      term.block_queries = usually(1, 200);
      term.block_keys = usually(1, 200);
      term.map = map(SPANATTN_BOOL, extent_.heads, ceil_div(extent_.queries, std::max<int64_t>(term.block_queries, 1)),
                     ceil_div(extent_.keys, std::max<int64_t>(term.block_keys, 1)));
    } else {
      const int64_t rows = pick_(0, 1) == 0 ? 1 : own_.queries;
      term.map = map(static_cast<int>(pick_(SPANATTN_BFLOAT16, SPANATTN_BOOL)), own_.heads, rows,
                     pick_(0, 1) == 0 ? 1 : own_.keys);
    }
    return term;
  }

  spanattn_extent extent_;
  spanattn_extent own_;
  Pick pick_;
  spanattn_mask mask_{.size = sizeof(spanattn_mask)};
  std::vector<spanattn_term> terms_;
  std::deque<HostTensor> tensors_;
};

inline spanattn_part part_around(spanattn_extent own, int64_t most_tokens, const Pick& pick) {
  const int64_t most_heads = std::min<int64_t>(most_tokens, 2);
  spanattn_part part{sizeof(part), pick(0, most_tokens), pick(0, most_tokens), pick(0, most_heads)};
  part.total_queries = part.first_query + own.queries + pick(0, most_tokens);
  part.total_keys = part.first_key + own.keys + pick(0, most_tokens);
  part.total_heads = part.first_head + own.heads + pick(0, most_heads);
  return part;
}

// Replaces k and v by a cache with the same key axis, if the sequences can share that evenly.
inline void put_in_pages(HostCall& host, FuzzedMask& mask, spanattn_extent extent, const Pick& pick) {
  const spanattn_tensor& offsets = mask.mask()->cu_seqlens_q;
  const int64_t sequences = offsets.rank == 0 ? extent.batch : std::max<int64_t>(offsets.shape[0] - 1, 1);
  const int64_t slots = offsets.rank == 0 ? extent.keys : extent.keys / sequences;
  const bool has_table = pick(0, 3) > 0;
  const int64_t size = has_table ? std::gcd(slots, pick(1, 48)) : slots;
  const int64_t pages = (has_table ? 0 : sequences) + (1 + pick(0, 5)) % 6;
  for (spanattn_tensor* cache : {&host.call.k, &host.call.v}) {
    *cache = host.input(cache->dtype, {pages, size, cache->shape[2], cache->shape[3]})->view();
  }
  if (has_table) host.call.page_table = mask.positions({sequences, slots / size}, pages - (pages > 0 ? 1 : 0));
  if (!has_table || pick(0, 2) == 2) host.call.first_slots = mask.positions({sequences}, slots);
}

// Sometimes puts any tensor in the place of an input.
inline void spoil(HostCall& host, const Pick& pick) {
  const std::array fields{&host.call.q,
                          &host.call.k,
                          &host.call.v,
                          &host.call.bias,
                          &host.call.sinks,
                          &host.call.alibi_slopes,
                          &host.call.dropout_seed,
                          &host.call.page_table,
                          &host.call.first_slots,
                          &host.gradients.dout,
                          &host.gradients.dlse};
  const int64_t field = pick(0, 8 * std::ssize(fields)) - 7 * std::ssize(fields) - 1;
  if (field < 0) return;
  Shape shape(pick(0, 4));
  for (int64_t& size : shape) size = pick(0, 5);
  *fields[field] = host.input(static_cast<int>(pick(SPANATTN_ABSENT, SPANATTN_BOOL)), shape)->view();
}

// Returns whether the pass ran.
inline bool check_pass(spanattn_status status, const std::vector<HostTensor*>& results) {
  require(status != SPANATTN_FAILED, "nothing fails but by a refusal");
  for (const HostTensor* result : results) {
    if (status == SPANATTN_OK) {
      result->for_each_index([&](const Index& index) { require(!std::isnan(result->at(index)), "all is written"); });
    } else {
      require(std::ranges::all_of(result->bytes(), [](uint8_t byte) { return byte == 0xFF; }),
              "a refusal writes nothing");
    }
  }
  return status == SPANATTN_OK;
}

inline void fuzz_append(const Pick& pick) {
  FuzzedMask integers({}, {}, pick);
  std::deque<HostTensor> tensors;
  const auto dtype = static_cast<int>(pick(SPANATTN_BFLOAT16, SPANATTN_FLOAT32));
  const auto output = [&](const Shape& shape) { return &tensors.emplace_back(dtype, shape, pick, false); };
  const auto input = [&](const Shape& shape) {
    tensors.emplace_back(dtype, shape, pick, true).fill([] { return 1; });
    return tensors.back().view();
  };
  const int64_t unit = pick(0, 1) == 0 ? 8 : 1;
  const int64_t sequences = (2 + pick(0, 3)) % 4;
  const bool is_packed = pick(0, 1) == 1;
  const Shape cache{(3 + pick(0, 4)) % 5, (5 + pick(0, 8)) % 9, (1 + pick(0, 2)) % 3, unit * pick(0, 5)};
  const Shape tokens{is_packed ? 1 : sequences, (1 + pick(0, 5)) % 6, cache[2], cache[3]};
  const std::vector caches{output(cache), output(cache)};
  spanattn_appending call = appending(caches[0]->view(), caches[1]->view(), input(tokens), input(tokens),
                                      integers.positions({sequences}, cache[1]));
  if (is_packed) call.cu_seqlens = integers.positions({sequences + 1}, tokens[1]);
  if (pick(0, 1) == 1) call.page_table = integers.positions({sequences, pick(0, 3)}, cache[0]);
  if (pick(0, 1) == 1) call.first_slots = integers.positions({sequences}, cache[1]);
  if (pick(0, 1) == 1) call.new_lengths = tensors.emplace_back(SPANATTN_INT32, Shape{sequences}, pick, false).view();
  std::vector<HostTensor*> results;
  if (pick(0, 2) > 0) {
    const Shape table{pick(0, 20), unit * pick(0, 2)};
    call.rotary_cos = input(table);
    call.rotary_sin = input(table);
    if (pick(0, 1) == 1) call.positions = integers.positions({sequences}, table[0]);
    call.q = input(tokens);
    call.rotated_q = results.emplace_back(output(tokens))->view();
    if (is_packed) call.cu_seqlens_q = integers.positions({sequences + 1}, tokens[1]);
    call.interleaved = static_cast<int32_t>(pick(0, 1));
    call.queries_share_position = static_cast<int32_t>(pick(0, 1));
  }
  require(spanattn_check_append(&call) != SPANATTN_FAILED, "an append can be checked");
  const spanattn_status status = spanattn_append(&call);
  if (check_pass(status, results)) return;
  check_pass(status, caches);
  // A GPU goes on where the host refuses a value.
  FaultRecord record;
  try {
    Appending appending = api::appending_of(&call);
    appending.record = &record;
    cpu::append_on_host(appending, 1);
  } catch (const Failure&) {
    return;
  }
  require(record.fault || cache[2] == 0, "a GPU records what the host refuses, if a token has a head");
}

// What a GPU does after the forward pass.
inline void audit(const spanattn_call& call) try {
  const Problem checked = api::check_call(&call);
  for (const Audit& audit : api::audits_of(checked).of_mask) {
    FaultRecord record;
    audit.report(record, api::results_of(checked), 0, 1);
    require(audit.is_suspect(0, 1) == static_cast<bool>(record.fault), "the quick test finds every fault, and no more");
  }
} catch (const Failure&) {  // NOLINT(bugprone-empty-catch): no pass follows a refusal
}

inline void fuzz(const Pick& pick) {
  if (pick(0, 7) == 7) return fuzz_append(pick);
  const std::array levels{"baseline", "avx2", "avx512", "avx512_bf16", "amx"};
  setenv("SPANATTN_CPU_LEVEL", levels[pick(0, levels.size() - 1)], 1);
  // Queries, keys and head size: small enough to be quick, and between them past each size at which a job is cut.
  constexpr std::array<std::array<int, 3>, 6> kLimits{
      {{9, 9, 9}, {40, 40, 20}, {5, 5, 260}, {20, 600, 3}, {300, 140, 2}, {2, 2500, 2}}};
  const auto [queries, keys, head_size] = kLimits[pick(0, kLimits.size() - 1)];
  const spanattn_extent own{(1 + pick(0, 2)) % 3, pick(0, queries), pick(0, keys), (1 + pick(0, 4)) % 5};
  const bool is_part = pick(0, 3) == 3;
  const spanattn_part part = part_around(own, is_part ? 150 : 0, pick);
  const spanattn_extent extent{own.batch, part.total_queries, part.total_keys, part.total_heads};
  FuzzedMask mask(extent, own, pick);
  HostCall host(own, mask.mask(), head_size, pick);
  if (is_part) host.call.part = &part;
  if (pick(0, is_part ? 31 : 2) == 2) put_in_pages(host, mask, own, pick);
  spoil(host, pick);

  const auto run_on = [&](int threads) {
    host.call.threads = threads;
    if (check_pass(host.forward(), host.forward_results())) check_pass(host.backward(), host.backward_results());
    return host.take_results();
  };
  require(run_on(1) == run_on(3), "results are the same on any number of threads");
  audit(host.call);

  spanattn_tile_counts counts{};
  require(spanattn_check_pages(&host.call) != SPANATTN_FAILED, "pages can be checked");
  require(spanattn_check_mask(mask.mask(), extent) != SPANATTN_FAILED, "a mask can be checked");
  require(spanattn_count_tiles(mask.mask(), extent, 64, 16, &counts) != SPANATTN_FAILED, "tiles can be counted");
}

}  // namespace spanattn::testing

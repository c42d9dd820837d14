#include "api/mask.hpp"

#include <array>

#include "api/expression.hpp"
#include "api/faults.hpp"
#include "api/views.hpp"
#include "plan/bit_tree.hpp"

namespace spanattn::api {
namespace {

// Each packed sequence and padded row takes up to two of a plan's segments, which an int counts.
constexpr int64_t kMaxSequences = (int64_t{1} << 30) - 2;
constexpr int64_t kMaxListLength = 1 << 30;

void check_spans(const spanattn_term& term) {
  Argument{"q_ranges", term.q_ranges}.need_axes(2, 2, "[spans, 2]");
  const int64_t count = term.q_ranges.shape[0];
  Argument{"q_ranges", term.q_ranges}.need_integers({count, 2}, "[spans, 2]");
  Argument{"k_ranges", term.k_ranges}.need_integers({count, 2}, "[spans of q_ranges, 2]");
  if (is_given(term.kinds)) Argument{"kinds", term.kinds}.need_integers({count}, "[spans of q_ranges]");
}

void check_tokens(const spanattn_term& term, spanattn_extent extent) {
  if (term.tokens != 0 && (term.tokens != extent.queries || term.tokens != extent.keys)) {
    bad_value("the neighborhood mask was made for ", term.tokens, " tokens, but there are ", extent.queries,
              " queries and ", extent.keys, " keys");
  }
}

void check_blocks(const spanattn_term& term, spanattn_extent extent) {
  if (term.block_queries < 1 || term.block_keys < 1) {
    bad_value("block_size is (", term.block_queries, ", ", term.block_keys, "); both must be at least 1");
  }
  const Argument keep{"keep", term.map};
  keep.need_dtype({SPANATTN_BOOL});
  keep.need_axes(2, 4, "[(batch), (heads), query blocks, key blocks]");
  const std::array needed{extent.batch, extent.heads, ceil_div(extent.queries, term.block_queries),
                          ceil_div(extent.keys, term.block_keys)};
  for (int axis = 1; axis <= term.map.rank; ++axis) {
    if (keep.from_end(axis) != needed[4 - axis] && (axis <= 2 || keep.from_end(axis) != 1)) {
      bad_value("keep has shape ", keep.shape(), "; with block_size (", term.block_queries, ", ", term.block_keys,
                ") it must be [(batch), (heads), query blocks, key blocks] = ", shape_text(needed),
                ", where batch and heads may be 1");
    }
  }
}

void check_documents(const spanattn_term& term, spanattn_extent extent) {
  const Argument ids{"ids", term.map};
  ids.need_dtype({SPANATTN_INT32, SPANATTN_INT64});
  ids.need_axes(1, 2, "[(batch), tokens]");
  if (ids.from_end(1) != extent.queries || ids.from_end(1) != extent.keys ||
      (term.map.rank == 2 && term.map.shape[0] != 1 && term.map.shape[0] != extent.batch)) {
    bad_value("ids has shape ", ids.shape(), "; it must be [(batch), tokens] for a batch of ", extent.batch, " with ",
              extent.queries, " queries and ", extent.keys, " keys, which must be equally many");
  }
}

void check_bits(const spanattn_term& term, spanattn_extent extent) {
  constexpr int64_t kSide = SPANATTN_BITS_REGION;
  constexpr int64_t kWords = plan::BitTree::kRecordWords;
  const Argument regions{"the map of regions", term.map};
  regions.need_dtype({SPANATTN_INT32});
  regions.need_axes(2, 4, "[(batch), (heads), query regions, key regions]");
  const std::array needed{extent.batch, extent.heads, ceil_div(extent.queries, kSide), ceil_div(extent.keys, kSide)};
  for (int axis = 1; axis <= term.map.rank; ++axis) {
    if (regions.from_end(axis) != needed[4 - axis] && (axis <= 2 || regions.from_end(axis) != 1)) {
      bad_value(regions.name, " has shape ", regions.shape(), "; it must be ", shape_text(needed),
                ", where batch and heads may be 1");
    }
  }
  const Argument records{"records", term.records};
  records.need_dtype({SPANATTN_INT32});
  records.need_axes(2, 2, "[n, 1024]");
  const int64_t count = term.records.shape[0];
  const bool has_gaps = (count > 0 && term.records.strides[1] != 1) || (count > 1 && term.records.strides[0] != kWords);
  if (count > INT32_MAX || term.records.shape[1] != kWords || has_gaps)
    bad_value("records has shape ", records.shape(), "; it must be [n, 1024] and contiguous, with n below 2^31");
}

const char* name_of_map(int kind) {
  switch (kind) {
    case SPANATTN_DENSE: return "the dense mask";
    case SPANATTN_INDICES: return "indices";
    case SPANATTN_DOCUMENTS: return "ids";
    case SPANATTN_BITS: return "the map of regions";
    default: return "keep";
  }
}

void check_indices(const spanattn_term& term, spanattn_extent extent) {
  const Argument indices{"indices", term.map};
  const char* layout = "[(batch), queries, key heads or 1, n]";
  indices.need_dtype({SPANATTN_INT32, SPANATTN_INT64});
  indices.need_axes(3, 4, layout);
  const int64_t heads = indices.from_end(2);
  if ((term.map.rank == 4 && term.map.shape[0] != 1 && term.map.shape[0] != extent.batch) ||
      indices.from_end(3) != extent.queries || (heads == 0 ? extent.heads : extent.heads % heads) != 0 ||
      std::max(heads, indices.from_end(1)) > kMaxListLength) {
    bad_value("indices has shape ", indices.shape(), "; it must be ", layout, " for a batch of ", extent.batch,
              " with ", extent.queries, " queries and ", extent.heads, " heads, and n at most 2^30");
  }
}

// Other terms would have to be tested key by key.
void check_beside_indices(std::span<const spanattn_term> terms) {
  const auto count = [&](int kind) { return std::ranges::count(terms, kind, &spanattn_term::kind); };
  if (count(SPANATTN_INDICES) > 0 && 1 + count(SPANATTN_BAND) + count(SPANATTN_AND) != std::ssize(terms)) {
    bad_value(
        "indices can be combined only by &, and only with packed, padded, causal and window; "
        "put -1 in the lists for whatever else is hidden");
  }
}

spanattn_part whole_of(spanattn_extent extent) {
  return {.total_queries = extent.queries, .total_keys = extent.keys, .total_heads = extent.heads};
}

void check_axis(const char* name, int64_t first, int64_t count, int64_t total) {
  if (first < 0 || total < count || total > plan::kMaxTokens || first > total - count) {
    bad_value("part.first_", name, " is ", first, " and the call has ", count, " of the whole problem's ", total,
              "; they must lie inside it, and it must have under 2^31");
  }
}

plan::Interval whole_axis(int64_t first, int64_t total) {
  return {static_cast<int>(-first), static_cast<int>(total - first)};
}

// Makes a geometry that was compiled for the whole problem the part's.
void narrow(plan::Geometry& geometry, const spanattn_part& part) {
  for (plan::Leaf& leaf : geometry.pattern.leaves) {
    plan::BlockMap& map = leaf.blocks;
    if (map.data == nullptr) continue;
    map.data += part.first_head * map.head_stride;
    map.first_query = static_cast<int>(part.first_query);
    map.first_key = static_cast<int>(part.first_key);
  }
  // Most parts of a causal batch hide nothing, and back ends are faster without a band.
  const plan::Sequence sequence = geometry.batch.uniform_sequence(0);
  if (geometry.batch.is_uniform() && geometry.band.within(sequence).full_keys(sequence.queries).contains(sequence.keys))
    geometry.band = {};
}

}  // namespace

plan::Integers integers_of(const spanattn_tensor& tensor, int column) {
  if (!is_given(tensor) || tensor.data == nullptr) return {};
  const bool is_wide = tensor.dtype == SPANATTN_INT64;
  const int64_t offset = column == 0 ? 0 : column * tensor.strides[1] * (is_wide ? 8 : 4);
  return {static_cast<const char*>(tensor.data) + offset, tensor.strides[0], is_wide};
}

plan::Integers integers_on(spanattn_device reader, const spanattn_tensor& tensor, int column) {
  return tensor.device.type == reader.type ? integers_of(tensor, column) : plan::Integers{};
}

int64_t count_packed(Argument offsets) {
  offsets.need_axes(1, 1, "[sequences + 1]");
  const int64_t count = offsets.tensor.shape[0] - 1;
  if (count < 0) bad_value(offsets.name, " is empty; it must be [sequences + 1]");
  offsets.need_dtype({SPANATTN_INT32, SPANATTN_INT64});
  if (count > kMaxSequences) bad_value(offsets.name, " has ", count, " sequences; it may have at most ", kMaxSequences);
  return count;
}

template <class Visit>
void CheckedMask::for_each_tensor(const Visit& visit) const {
  const auto if_given = [&](const char* name, const spanattn_tensor& tensor) {
    if (is_given(tensor)) visit(Argument{name, tensor});
  };
  if_given("cu_seqlens_q", mask_.cu_seqlens_q);
  if_given("cu_seqlens_k", mask_.cu_seqlens_k);
  if_given("q_lens", mask_.q_lens);
  if_given("k_lens", mask_.k_lens);
  for (const spanattn_term& term : terms_) {
    if_given(name_of_map(term.kind), term.map);
    if_given("records", term.records);
    if_given("q_ranges", term.q_ranges);
    if_given("k_ranges", term.k_ranges);
    if_given("kinds", term.kinds);
  }
}

CheckedMask::CheckedMask(const spanattn_mask* mask, spanattn_extent extent, const spanattn_part* part)
    : extent_(extent), part_(part == nullptr ? whole_of(extent) : read_struct("part", part)) {
  const std::array sizes{extent.batch, extent.queries, extent.keys, extent.heads};
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0 || size > plan::kMaxTokens; }) ||
      extent.batch * std::max(extent.queries, extent.keys) > plan::kMaxTokens) {
    bad_value("[batch, queries, keys, heads] is ", shape_text(sizes),
              "; none may be negative, and a tensor must have under 2^31 tokens");
  }
  check_part();
  if (mask == nullptr) return;
  mask_ = read_struct("mask", mask);
  if (mask_.term_count < 0) bad_value("mask.term_count is ", mask_.term_count, "; it must not be negative");
  const char* term = reinterpret_cast<const char*>(mask_.terms);
  for (int n = 0; n < mask_.term_count; ++n, term += terms_.back().size) {
    terms_.push_back(read_struct("mask.terms[]", reinterpret_cast<const spanattn_term*>(term)));
  }
  check_layout();
  check_terms();
  for_each_tensor([](Argument argument) { argument.need_data(); });
}

void CheckedMask::check_part() const {
  check_axis("query", part_.first_query, extent_.queries, part_.total_queries);
  check_axis("key", part_.first_key, extent_.keys, part_.total_keys);
  check_axis("head", part_.first_head, extent_.heads, part_.total_heads);
}

void CheckedMask::check_layout() const {
  const bool is_packed = is_given(mask_.cu_seqlens_q) || is_given(mask_.cu_seqlens_k);
  const bool is_padded = is_given(mask_.q_lens) || is_given(mask_.k_lens);
  if (is_packed) {
    if (is_padded) bad_value("the mask has both cu_seqlens and lengths; give one or the other");
    if (extent_.batch != 1) bad_value("a packed mask needs a batch of one, but the batch is ", extent_.batch);
    const int64_t count = count_packed({"cu_seqlens_q", mask_.cu_seqlens_q}) + 1;
    Argument{"cu_seqlens_k", mask_.cu_seqlens_k}.need_integers({count}, "as long as cu_seqlens_q");
  }
  if (is_given(mask_.q_lens)) Argument{"q_lens", mask_.q_lens}.need_integers({extent_.batch}, "[batch]");
  if (is_given(mask_.k_lens)) Argument{"k_lens", mask_.k_lens}.need_integers({extent_.batch}, "[batch]");
  if (is_padded && sequences() > kMaxSequences) {
    bad_value("the mask has ", sequences(), " sequences; it may have at most ", kMaxSequences);
  }
}

void CheckedMask::check_terms() const {
  std::vector<bool> holds_dense;  // for each operand on the stack
  int64_t spans = 0;
  const spanattn_extent whole{extent_.batch, part_.total_queries, part_.total_keys, part_.total_heads};
  for (const spanattn_term& term : terms_) {
    switch (term.kind) {
      case SPANATTN_BAND:
        if (term.align != SPANATTN_BOTTOM_RIGHT && term.align != SPANATTN_TOP_LEFT) {
          bad_value("a band's align is ", term.align, "; it must be a spanattn_align");
        }
        break;
      case SPANATTN_SPANS:
        check_tokens(term, whole);
        check_spans(term);
        if (term.q_ranges.shape[0] > INT32_MAX - spans) bad_value("q_ranges is too long: a mask has under 2^31 spans");
        spans += term.q_ranges.shape[0];
        break;
      case SPANATTN_BLOCKS:
        check_tokens(term, whole);
        check_blocks(term, whole);
        break;
      case SPANATTN_DOCUMENTS: check_documents(term, whole); break;
      case SPANATTN_BITS: check_bits(term, whole); break;
      case SPANATTN_DENSE: {
        const Argument dense{"the dense mask", term.map};
        if (term.map.dtype != SPANATTN_BOOL) dense.need_floating();
        dense.need_broadcast_to_scores(extent_);
        break;
      }
      case SPANATTN_INDICES:
        if (is_part()) bad_value("the mask has indices, but such a call cannot be a part");
        check_indices(term, extent_);
        break;
      case SPANATTN_AND:
      case SPANATTN_OR: {
        if (holds_dense.size() < 2) bad_value("mask.terms is not postfix: an AND or OR lacks an operand");
        const bool either = holds_dense.back() || holds_dense[holds_dense.size() - 2];
        if (either && term.kind == SPANATTN_OR) bad_value("an operand of OR holds a dense mask; apply it with AND");
        holds_dense.pop_back();
        holds_dense.back() = either;
        continue;
      }
      default: bad_value("a term's kind is ", term.kind, "; it must be a spanattn_term_kind");
    }
    holds_dense.push_back(term.kind == SPANATTN_DENSE);
  }
  if (holds_dense.size() > 1) bad_value("mask.terms is not postfix: ", holds_dense.size(), " operands are left over");
  check_beside_indices(terms_);
}

void CheckedMask::need_device(spanattn_device device) const {
  for_each_tensor([&](Argument argument) { argument.need_device(device); });
}

void CheckedMask::check_values() const {
  refuse_faults(audits(kHostDevice));
  const auto is_readable_list = [](const spanattn_term& term) {
    return term.kind == SPANATTN_INDICES && is_readable(term.map);
  };
  if (std::ranges::any_of(terms_, is_readable_list))
    refuse_faults(listing(), static_cast<int>(extent_.batch), static_cast<int>(extent_.queries));
}

Listing CheckedMask::listing() const {
  const auto term = std::ranges::find(terms_, SPANATTN_INDICES, &spanattn_term::kind);
  if (term == terms_.end()) return {};
  const Argument indices{"indices", term->map};
  const CellTensor axes = cell_tensor(term->map);
  return {.is_given = true,
          .skips_excess = term->skips_excess != 0,
          .heads = static_cast<int>(indices.from_end(2)),
          .length = static_cast<int>(indices.from_end(1)),
          .keys = static_cast<int>(extent_.keys),
          .entries = {axes.data, 1, axes.dtype == SPANATTN_INT64},
          .batch_stride = axes.batch_stride,
          .query_stride = axes.head_stride,
          .head_stride = axes.query_stride,
          .entry_stride = axes.key_stride};
}

std::vector<Audit> CheckedMask::audits(spanattn_device reader, const Pages& pages, const plan::Band& band) const {
  using enum Fault::Name;
  const auto queries = static_cast<int>(part_.total_queries);
  const auto keys = static_cast<int>(part_.total_keys);
  const auto rows = static_cast<int>(extent_.batch);
  const bool is_packed = is_given(mask_.cu_seqlens_q);
  const SequenceAudit layout{
      .q = {is_packed ? kCuSeqlensQ : kQLens, queries,
            integers_on(reader, is_packed ? mask_.cu_seqlens_q : mask_.q_lens)},
      .k = {is_packed ? kCuSeqlensK : kKLens, keys, integers_on(reader, is_packed ? mask_.cu_seqlens_k : mask_.k_lens)},
      .sequences = static_cast<int>(sequences()),
      .is_packed = is_packed,
      .starts_at_zero = mask_.starts_at_zero != 0,
      .pages = pages,
      .band = band};
  std::vector<Audit> audits;
  if (layout.q.values || layout.k.values || pages) audits.push_back({.sequences = layout, .rows = rows});
  for (const spanattn_term& term : terms_) {
    if (term.kind != SPANATTN_SPANS) continue;
    const SpanAudit spans{
        .count = static_cast<int>(term.q_ranges.shape[0]),
        .q = {kQRanges, queries, integers_on(reader, term.q_ranges, 0), integers_on(reader, term.q_ranges, 1)},
        .k = {kKRanges, keys, integers_on(reader, term.k_ranges, 0), integers_on(reader, term.k_ranges, 1)},
        .kinds = {kKinds, SPANATTN_SPAN_CAUSAL | SPANATTN_SPAN_INVERSE_CAUSAL, integers_on(reader, term.kinds)}};
    if (!spans.q.begins && !spans.k.begins && !spans.kinds.values) continue;
    if (audits.empty() || audits.back().span_list_count == Audit::kMostSpanLists) audits.push_back({.rows = rows});
    audits.back().span_lists[audits.back().span_list_count++] = spans;
  }
  return audits;
}

bool CheckedMask::is_part() const {
  return extent_.queries != part_.total_queries || extent_.keys != part_.total_keys ||
         extent_.heads != part_.total_heads;
}

int64_t CheckedMask::sequences() const {
  return is_given(mask_.cu_seqlens_q) ? mask_.cu_seqlens_q.shape[0] - 1 : extent_.batch;
}

std::vector<spanattn_tensor> CheckedMask::dense_masks() const {
  std::vector<spanattn_tensor> masks;
  for (const spanattn_term& term : terms_) {
    if (term.kind == SPANATTN_DENSE) masks.push_back(term.map);
  }
  return masks;
}

plan::Geometry CheckedMask::geometry() const {
  const bool is_packed = is_given(mask_.cu_seqlens_q);
  plan::Geometry geometry;
  geometry.heads = static_cast<int>(extent_.heads);
  geometry.batch = {.rows = static_cast<int>(extent_.batch),
                    .queries = static_cast<int>(extent_.queries),
                    .keys = static_cast<int>(extent_.keys),
                    .packed_sequences = is_packed ? static_cast<int>(sequences()) : 0,
                    .is_packed = is_packed,
                    .q_bounds = integers_of(is_packed ? mask_.cu_seqlens_q : mask_.q_lens),
                    .k_bounds = integers_of(is_packed ? mask_.cu_seqlens_k : mask_.k_lens),
                    .whole_queries = whole_axis(part_.first_query, part_.total_queries),
                    .whole_keys = whole_axis(part_.first_key, part_.total_keys)};
  compile_expression(terms_, geometry);
  if (is_part()) narrow(geometry, part_);
  return geometry;
}

}  // namespace spanattn::api

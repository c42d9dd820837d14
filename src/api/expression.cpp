#include "api/expression.hpp"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "api/mask.hpp"
#include "api/views.hpp"

namespace spanattn::api {
namespace {

using plan::Band;
using plan::Leaf;
using plan::Pattern;

// A leaf, or an & or | of operands none of which is the same operator.
struct Node {
  int kind = SPANATTN_BAND;  // spanattn_term_kind
  Band band;
  std::vector<const spanattn_term*> terms;
  std::vector<Node> operands;
  int leaves = 1;
};

Node leaf_of(const spanattn_term& term) {
  if (term.kind == SPANATTN_INDICES) return {};  // an open band: lists are a source of keys, and no pattern
  Node node{.kind = term.kind, .terms = {&term}};
  if (term.kind == SPANATTN_BAND) {
    Band::Bounds& bounds = term.align == SPANATTN_TOP_LEFT ? node.band.top_left : node.band.bottom_right;
    bounds = {clamp_to(term.lower, -plan::kMaxTokens, plan::kMaxTokens),
              clamp_to(term.upper, -plan::kMaxTokens, plan::kMaxTokens)};
  }
  return node;
}

Band::Bounds intersection(Band::Bounds a, Band::Bounds b) {
  return {std::max(a.lower, b.lower), std::min(a.upper, b.upper)};
}

void add_operand(Node& parent, Node operand) {
  const int merging_kind = parent.kind == SPANATTN_AND ? SPANATTN_BAND : SPANATTN_SPANS;
  const auto twin = std::ranges::find(parent.operands, merging_kind, &Node::kind);
  if (operand.kind == merging_kind && twin != parent.operands.end()) {
    twin->band = {intersection(twin->band.top_left, operand.band.top_left),
                  intersection(twin->band.bottom_right, operand.band.bottom_right)};
    twin->terms.insert(twin->terms.end(), operand.terms.begin(), operand.terms.end());
  } else {
    parent.leaves += operand.leaves;
    parent.operands.push_back(std::move(operand));
  }
}

Node combine(int kind, Node left, Node right) {
  Node parent{.kind = kind, .leaves = 0};
  for (Node* side : {&left, &right}) {
    if (side->kind != kind) {
      add_operand(parent, std::move(*side));
      continue;
    }
    for (Node& operand : side->operands) add_operand(parent, std::move(operand));
  }
  if (parent.operands.size() == 1) return std::move(parent.operands.front());
  return parent;
}

plan::BlockMap block_map(const spanattn_term& term) {
  const CellTensor map = cell_tensor(term.map);
  return {.data = static_cast<const uint8_t*>(map.data),
          .batch_stride = map.batch_stride,
          .head_stride = map.head_stride,
          .query_stride = map.query_stride,
          .key_stride = map.key_stride,
          .block = {clamp_to(term.block_queries, 1, plan::kMaxTokens), clamp_to(term.block_keys, 1, plan::kMaxTokens)}};
}

Leaf documents_leaf(const spanattn_term& term, int ordinal) {
  const CellTensor ids = cell_tensor(term.map);  // its last two axes are the batch and the tokens
  const bool is_wide = ids.dtype == SPANATTN_INT64;
  return {.kind = Leaf::Kind::kDocuments,
          .ordinal = static_cast<uint8_t>(ordinal),
          .has_wide_ids = is_wide,
          .blocks = {.data = static_cast<const uint8_t*>(ids.data),
                     .batch_stride = ids.query_stride * (is_wide ? 8 : 4),
                     .query_stride = ids.key_stride,
                     .key_stride = ids.key_stride}};
}

Leaf bits_leaf(const spanattn_term& term) {
  plan::BlockMap map = block_map(term);
  for (int64_t* stride : {&map.batch_stride, &map.head_stride, &map.query_stride, &map.key_stride}) *stride *= 4;
  return {.kind = Leaf::Kind::kBits,
          .record_count = static_cast<uint32_t>(term.records.shape[0]),
          .blocks = map,
          .records = static_cast<const int32_t*>(term.records.data)};
}

class Emitter {
 public:
  explicit Emitter(plan::Geometry& geometry) : geometry_(geometry) {}

  void emit(Node& node) {  // NOLINT(misc-no-recursion): no deeper than Pattern::kMaxLeaves
    if (node.operands.empty()) return emit_leaf(node);
    // Largest first: a later operand has at most half the leaves, so the stack grows with their logarithm.
    std::ranges::sort(node.operands, std::greater{}, &Node::leaves);
    for (Node& operand : node.operands) {
      emit(operand);
      if (&operand == &node.operands.front()) continue;
      emit_step(node.kind == SPANATTN_AND ? Pattern::Step::kAnd : Pattern::Step::kOr);
    }
  }

 private:
  void emit_step(Pattern::Step step) { geometry_.pattern.steps[geometry_.pattern.step_count++] = step; }

  void emit_leaf(const Node& node) {
    Leaf& leaf = geometry_.pattern.leaves[leaves_];
    if (node.kind == SPANATTN_BAND) {
      leaf = {.kind = Leaf::Kind::kBand, .band = node.band};
    } else if (node.kind == SPANATTN_BLOCKS) {
      leaf = {.kind = Leaf::Kind::kBlocks, .blocks = block_map(*node.terms.front())};
    } else if (node.kind == SPANATTN_DOCUMENTS) {
      leaf = documents_leaf(*node.terms.front(), geometry_.document_leaves++);
    } else if (node.kind == SPANATTN_BITS) {
      leaf = bits_leaf(*node.terms.front());
    } else if (node.kind == SPANATTN_SPANS) {
      leaf.kind = Leaf::Kind::kSpans;
      for (const spanattn_term* term : node.terms) {
        geometry_.span_sources.push_back({.q_begin = integers_of(term->q_ranges, 0),
                                          .q_end = integers_of(term->q_ranges, 1),
                                          .k_begin = integers_of(term->k_ranges, 0),
                                          .k_end = integers_of(term->k_ranges, 1),
                                          .kinds = integers_of(term->kinds),
                                          .count = static_cast<int>(term->q_ranges.shape[0]),
                                          .leaf = leaves_});
      }
    } else if (!node.terms.empty() && geometry_.dense_masks.size() < plan::kMaxDenseMasks) {
      leaf = {.kind = Leaf::Kind::kDense, .ordinal = static_cast<uint8_t>(geometry_.dense_masks.size())};
      geometry_.dense_masks.push_back(cell_tensor(node.terms.front()->map));
    } else {
      geometry_.is_exact = false;
    }
    ++leaves_;
    emit_step(Pattern::Step::kNextLeaf);
  }

  plan::Geometry& geometry_;
  int leaves_ = 0;
};

}  // namespace

void compile_expression(std::span<const spanattn_term> terms, plan::Geometry& geometry) {
  if (terms.empty()) return;
  std::vector<Node> stack;
  for (const spanattn_term& term : terms) {
    if (term.kind == SPANATTN_AND || term.kind == SPANATTN_OR) {
      Node right = std::move(stack.back());
      stack.pop_back();
      stack.back() = combine(term.kind, std::move(stack.back()), std::move(right));
    } else {
      stack.push_back(leaf_of(term));
    }
  }

  Node& root = stack.back();
  if (root.kind == SPANATTN_BAND) {
    geometry.band = root.band;
    return;
  }
  const auto band = std::ranges::find(root.operands, SPANATTN_BAND, &Node::kind);
  if (root.kind == SPANATTN_AND && band != root.operands.end()) {
    geometry.band = band->band;
    root.operands.erase(band);
    --root.leaves;
  }
  if (root.leaves > Pattern::kMaxLeaves) root = Node{.kind = SPANATTN_DENSE};
  Emitter(geometry).emit(root);
}

}  // namespace spanattn::api

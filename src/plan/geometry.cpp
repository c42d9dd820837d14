#include "plan/geometry.hpp"

#include <utility>

namespace spanattn::plan {
namespace {

Band::Bounds mirrored(Band::Bounds bounds) { return {-bounds.upper, -bounds.lower}; }
Band mirrored(const Band& band) { return {mirrored(band.top_left), mirrored(band.bottom_right)}; }

}  // namespace

Geometry Geometry::transposed() const {
  Geometry result = *this;
  std::swap(result.batch.queries, result.batch.keys);
  std::swap(result.batch.q_bounds, result.batch.k_bounds);
  std::swap(result.batch.whole_queries, result.batch.whole_keys);
  result.band = mirrored(band);
  for (Leaf& leaf : result.pattern.leaves) {
    leaf.band = mirrored(leaf.band);
    leaf.is_transposed = !leaf.is_transposed;
    std::swap(leaf.blocks.query_stride, leaf.blocks.key_stride);
    std::swap(leaf.blocks.block.queries, leaf.blocks.block.keys);
    std::swap(leaf.blocks.first_query, leaf.blocks.first_key);
  }
  for (SpanSource& source : result.span_sources) source.is_transposed = !source.is_transposed;
  for (CellTensor& mask : result.dense_masks) mask = mask.transposed();
  return result;
}

}  // namespace spanattn::plan

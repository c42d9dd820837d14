#include "route/workspace.hpp"

#include "core/dtypes.hpp"

namespace spanattn::route {
namespace {

// A residual's bytes are accessed with as many elements of its out.
int alignment_of(const TokenTensor& tensor) { return tensor.dtype == SPANATTN_INT8 ? 8 : 16; }

bool is_aligned(const TokenTensor& tensor) {
  if (tensor.dtype == SPANATTN_ABSENT) return true;
  const auto steps_evenly = [&](int size, int64_t stride) {
    constexpr int64_t kLargestStrideBytes = int64_t{1} << 40;  // TMA's
    const int64_t bytes = stride * element_bytes(tensor.dtype);
    return size == 1 || (bytes % alignment_of(tensor) == 0 && bytes >= 0 && bytes < kLargestStrideBytes);
  };
  return reinterpret_cast<uintptr_t>(tensor.data) % alignment_of(tensor) == 0 &&
         (tensor.element_stride == 1 || tensor.size == 1) && steps_evenly(tensor.heads, tensor.head_stride) &&
         steps_evenly(tensor.tokens, tensor.token_stride) && steps_evenly(tensor.batch, tensor.batch_stride);
}

TokenTensor take_padded_like(const TokenTensor& tensor, Arena& arena) {
  const int unit = alignment_of(tensor) / element_bytes(tensor.dtype);
  TokenTensor padded = tensor.contiguous(ceil_div(tensor.size, unit) * unit);
  padded.data = arena.take<std::byte>(padded.vectors() * padded.size * element_bytes(tensor.dtype));
  return padded;
}

TokenTensor readable_copy(const TokenTensor& tensor, Arena& arena) {
  TokenTensor copy = take_padded_like(tensor, arena);
  copy.size = tensor.size;  // the padding is never written, so it must not be read
  return copy;
}

TokenTensor readable(const TokenTensor& tensor, Arena& arena) {
  return is_aligned(tensor) ? tensor : readable_copy(tensor, arena);
}

// FlashMLA's layouts are validated instead.
TokenTensor readable_keys(const Problem& problem, const TokenTensor& tensor, Arena& arena) {
  return problem.call.cache_layout == SPANATTN_FLASH_MLA ? tensor : readable(tensor, arena);
}

// Room for float32 sums of a gradient, in vectors of whole fours.
TokenTensor sums_of(TokenTensor gradient, Arena& arena) {
  gradient.dtype = SPANATTN_FLOAT32;
  return take_padded_like(gradient, arena);
}

// Its vectors must also end on a multiple of 16 bytes, so a stand-in's may be longer.
TokenTensor writable(const TokenTensor& tensor, Arena& arena) {
  if (tensor.dtype == SPANATTN_ABSENT) return tensor;
  const bool is_whole = tensor.size * element_bytes(tensor.dtype) % alignment_of(tensor) == 0;
  return is_whole && is_aligned(tensor) ? tensor : take_padded_like(tensor, arena);
}

TokenTensor key_gradient(const Problem& problem, const Route& route, const TokenTensor& gradient, Arena& arena) {
  const bool needs_sums = problem.listing || (route.sharing.relay_legs > 1 && gradient.dtype != SPANATTN_FLOAT32);
  return needs_sums ? sums_of(gradient, arena) : writable(gradient, arena);
}

cuda::QueryRows take_rows(const Problem& problem, const Route& route, Arena& arena) {
  const Kernel& kernel = *route.main_kernel();
  if (route.is_all_short) return {TokenTensor{}, 0, kernel.dq_layout, /*notes_written=*/false, arena};
  const bool has_owners = route.sharing.owners_write_dq;
  const bool needs_sums = !has_owners || problem.k.tokens > kernel.tile.queries;
  const bool notes_written =
      has_owners || route.short_kernel != nullptr || (route.sharing.side && !problem.geometry.batch.is_uniform());
  return {problem.q, needs_sums ? kernel.head_size : 0, kernel.dq_layout, notes_written, arena};
}

}  // namespace

MainScratch::MainScratch(const Problem& problem, const WorkSharing& sharing, Arena& arena)
    : taken_tickets(sharing.counts_tickets ? arena.take<int>(1) : nullptr),
      jobs(sharing.listed_jobs > 0 ? arena.take<cuda::ListedJob>(sharing.listed_jobs) : nullptr),
      side(sharing.side) {
  if (side) {
    side.counts = arena.take<cuda::SideCounts>(1);
    side.units = arena.take<cuda::UnitProgress>(sharing.most_tickets);
    side.first_shares = arena.take<int>(problem.geometry.batch.segments() + 1);
  }
  if (!sharing.cuts_last_wave()) return;
  // Backward, a row has dK and then dV.
  const int dk_width = problem.is_backward ? cuda::PieceResults::width_for(problem.k.size) : 0;
  results = cuda::PieceResults(sharing.last_wave.results, sharing.piece_rows, dk_width + problem.v.size, arena);
}

ForwardWorkspace::ForwardWorkspace(const Problem& problem, const Route& route, void* memory)
    : arena_(memory),
      // The kernels take a positive scale. Its sign, or its being zero, goes into a copy of q, where it is exact.
      q(problem.scale.sign == 1 ? readable(problem.q, arena_) : readable_copy(problem.q, arena_)),
      k(readable_keys(problem, problem.k, arena_)),
      v(readable_keys(problem, problem.v, arena_)),
      out(writable(problem.out, arena_)),
      out_residual(writable(problem.out_residual, arena_)),
      main(problem, route.sharing, arena_) {
  if (route.precision() == SPANATTN_8BIT) {
    const auto lay_out = [&](void* results, Arena& scratch) {
      Arena arena(results);
      quantised = cuda::QuantisedKeys(problem.geometry.batch, problem.k.heads, *route.lean, arena, scratch);
      return arena.used();
    };
    Arena measuring(nullptr);
    quantised_bytes = lay_out(nullptr, measuring);
    const bool is_given = problem.call.quantised != nullptr;
    lay_out(is_given ? problem.call.quantised : arena_.take<std::byte>(static_cast<int64_t>(quantised_bytes)), arena_);
  }
  if (route.decoder == nullptr) return;
  const plan::Decoding& decoding = route.decode.decoding;
  if (route.decode.split_count > 0) {
    decoded =
        cuda::PieceResults(route.decode.piece_count, decoding.most_queries * decoding.heads, problem.v.size, arena_);
    splits = arena_.take<plan::Split>(route.decode.split_count);
  }
  const plan::TileShape tile = route.main_kernel() != nullptr ? route.sharing.tile : route.decoder->tile;
  const size_t plan_bytes = route.plans_decoding(problem) ? plan::Plan(problem.geometry, tile, nullptr).bytes : 0;
  own_plan = plan::Plan(problem.geometry, tile, arena_.take<std::byte>(static_cast<int64_t>(plan_bytes)));
  own_plan.decoded_queries = decoding.most_queries;
}

BackwardWorkspace::BackwardWorkspace(const Problem& problem, const Route& route, void* memory)
    : arena_(memory),
      main(problem, route.sharing, arena_),
      q(readable(problem.q, arena_)),
      k(readable(problem.k, arena_)),
      v(readable(problem.v, arena_)),
      out(readable(problem.out, arena_)),
      out_residual(readable(problem.out_residual, arena_)),
      dout(readable(problem.dout, arena_)),
      dq(writable(problem.dq, arena_)),
      dk(key_gradient(problem, route, problem.dk, arena_)),
      dv(key_gradient(problem, route, problem.dv, arena_)),
      rows(take_rows(problem, route, arena_)),
      mark_count(problem.is_deterministic() ? route.sharing.plan_rows * problem.q.heads * route.main_kernel()->dq_marks
                                            : 0),
      dq_marks(mark_count > 0 ? arena_.take<int>(mark_count) : nullptr),
      relay_count(route.sharing.relay_legs > 1 ? route.sharing.plan_rows * problem.k.heads : 0),
      relay_counts(relay_count > 0 ? arena_.take<int>(relay_count) : nullptr) {}

}  // namespace spanattn::route

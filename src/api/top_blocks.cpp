#include "api/top_blocks.hpp"

#include "api/devices.hpp"
#include "api/views.hpp"
#include "cpu/top_blocks.hpp"
#include "cuda/support/top_blocks.hpp"
#include "plan/arena.hpp"

namespace spanattn::api {
namespace {

// Enough to fill a GPU. More would make the scores' memory grow with the square of the tokens.
constexpr int kMostWorkers = 1024;
constexpr double kMostChoiceBytes = 0x1p34;

void check_choice(const spanattn_block_choice& call) {
  const Argument q{"q", call.q};
  const Argument k{"k", call.k};
  q.need_tokens();
  k.need_tokens();
  k.need_dtype({call.q.dtype});
  k.need_device(call.q.device);
  if (call.q.rank != call.k.rank || (call.q.rank == 4 && q.from_end(4) != k.from_end(4)) ||
      q.from_end(1) != k.from_end(1) || (k.from_end(2) == 0 ? q.from_end(2) : q.from_end(2) % k.from_end(2)) != 0) {
    bad_value("q has shape ", q.shape(), " and k ", k.shape(),
              "; they must have the same batch and head size, and k's heads must divide q's");
  }
  if (!(call.share > 0 && call.share <= 1)) {
    bad_value("the share of blocks to keep is ", call.share, "; it must be above 0 and at most 1");
  }
  if (std::min(call.block_queries, call.block_keys) < 1) {
    bad_value("block_size is (", call.block_queries, ", ", call.block_keys, "); each must be at least 1");
  }
  if (call.threads < 0) bad_value("threads is ", call.threads, "; it must not be negative");
}

// In floating point, where the products cannot overflow.
void check_choice_size(const BlockChoice& choice) {
  const auto pieces = [](const Pooled& side) {
    return static_cast<double>(side.tensor.batch) * side.tensor.heads * static_cast<double>(side.pitch());
  };
  const double means = (pieces(choice.q) + pieces(choice.k)) * std::max(choice.q.tensor.size, 1) * sizeof(float);
  if (pieces(choice.q) * choice.k.blocks() + means > kMostChoiceBytes) {
    bad_value("there are ", choice.q.blocks(), " x ", choice.k.blocks(),
              " blocks in each head, and choosing among them would take over 16 GiB; use a larger block_size");
  }
}

void need_native_choice(const spanattn_tensor& q) {
  std::string why = q.device.type == SPANATTN_HOST ? "" : why_unusable(SPANATTN_SM80, q.device);
  if (q.dtype == SPANATTN_FLOAT64) why = "it has no float64";
  if (!why.empty()) throw Failure(SPANATTN_UNSUPPORTED, "spanattn_top_blocks cannot serve this call: " + why);
}

struct LaidOutChoice {
  BlockChoice choice;
  size_t bytes;
};

LaidOutChoice lay_out_choice(const spanattn_block_choice& call, void* workspace) {
  check_choice(call);
  const bool has_batch = call.q.rank == 4;
  BlockChoice choice{.q = {token_tensor(call.q, has_batch), clamp_to(call.block_queries, 1, INT32_MAX)},
                     .k = {token_tensor(call.k, has_batch), clamp_to(call.block_keys, 1, INT32_MAX)}};
  check_choice_size(choice);
  need_native_choice(call.q);
  choice.kept = std::max(1, static_cast<int>(call.share * choice.k.blocks()));
  choice.workers = clamp_to(choice.groups(), 0, kMostWorkers);
  Arena arena(workspace);
  for (Pooled* side : {&choice.q, &choice.k}) side->means = arena.take<float>(side->pieces() * side->tensor.size);
  choice.scores = arena.take<uint32_t>(int64_t{choice.workers} * Pooled::kGroup * choice.k.blocks());
  return {choice, arena.used()};
}

}  // namespace

size_t prepare_top_blocks(const spanattn_block_choice* call) {
  return lay_out_choice(read_struct("choice", call), nullptr).bytes;
}

void choose_top_blocks(const spanattn_block_choice* call) {
  const spanattn_block_choice given = read_struct("choice", call);
  auto [choice, bytes] = lay_out_choice(given, given.workspace);
  Argument{"q", given.q}.need_data();
  Argument{"k", given.k}.need_data();
  if (choice.workers == 0 || choice.k.blocks() == 0) return;
  if (given.keep == nullptr) bad_value("keep is null");
  if (given.workspace == nullptr || given.workspace_bytes < bytes ||
      reinterpret_cast<uintptr_t>(given.workspace) % 16 != 0) {
    bad_value("the workspace must have ", bytes, " bytes, and be aligned to 16");
  }
  choice.keep = given.keep;
  const spanattn_device device = given.q.device;
  if (device.type == SPANATTN_HOST) cpu::choose_blocks_on_host(choice, clamp_to(given.threads, 0, INT32_MAX));
#ifdef SPANATTN_WITH_CUDA
  if (device.type == SPANATTN_CUDA) cuda::choose_blocks_on_device(choice, device.index, given.stream);
#endif
}

}  // namespace spanattn::api

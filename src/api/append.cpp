#include "api/append.hpp"

#include <array>

#include "api/devices.hpp"
#include "api/faults.hpp"
#include "api/mask.hpp"
#include "api/pages.hpp"
#include "cpu/append.hpp"
#include "cuda/support/append.hpp"

namespace spanattn::api {
namespace {

// Its structure, dtypes and shapes are valid.
class CheckedAppend {
 public:
  explicit CheckedAppend(const spanattn_appending* call)
      : call_(read_struct("appending", call)),
        sequences_(check_tokens()),
        pages_({"k_cache", call_.k_cache}, call_.page_table, call_.first_slots, sequences_) {
    if (call_.threads < 0) bad_value("threads is ", call_.threads, "; it must not be negative");
    if (const int capacity = pages_.pages().capacity;
        !is_given(call_.cu_seqlens) && sequences_ > 0 && tokens_in(call_.k) > capacity) {
      bad_value("k has ", tokens_in(call_.k), " tokens for each sequence, but its capacity in k_cache is ", capacity);
    }
    need_one_each({"lengths", call_.lengths});
    if (is_given(call_.new_lengths)) {
      need_one_each({"new_lengths", call_.new_lengths});
      Argument{"new_lengths", call_.new_lengths}.need_own_elements();
      if (sequences_ > 0 && call_.new_lengths.data != nullptr && call_.new_lengths.data == call_.lengths.data) {
        bad_value("new_lengths is lengths itself, which is read while it is written");
      }
    }
    for (const Argument& scale : {Argument{"k_scale", call_.k_scale}, Argument{"v_scale", call_.v_scale}}) {
      if (!is_given(scale.tensor)) continue;
      scale.need_floating();
      scale.need_scale_of(call_.k_cache, sequences_);
      scale.need_data();
    }
    check_rotary();
    if (is_given(call_.q)) check_queries();
  }

  [[nodiscard]] const spanattn_appending& given() const { return call_; }

  void need_integers_on_device() const {
    pages_.need_device(device());
    for (const Argument& argument : std::initializer_list<Argument>{{"cu_seqlens", call_.cu_seqlens},
                                                                    {"cu_seqlens_q", call_.cu_seqlens_q},
                                                                    {"lengths", call_.lengths},
                                                                    {"new_lengths", call_.new_lengths},
                                                                    {"positions", call_.positions},
                                                                    {"k_scale", call_.k_scale},
                                                                    {"v_scale", call_.v_scale}}) {
      if (is_given(argument.tensor)) argument.need_device(device());
    }
  }

  void check_values() const {
    const Appending known = known_on_host();
    for (int n = 0; n <= known.sequences; ++n) refuse(known.offset_fault(n));
    for (int s = 0; s < known.sequences; ++s) {
      refuse(known.sequence_fault(s));
      if (!known.lengths) continue;
      const auto length = static_cast<int>(known.lengths[s]);
      const plan::Interval columns =
          columns_of(known.pages, s, {length, length + known.tokens_of(known.transfers[0], s).size()});
      for (int column = columns.begin; column < columns.end; ++column)
        refuse(page_fault(Fault::Name::kKCache, known.pages, s, column));
    }
  }

  [[nodiscard]] Appending appending() const {
    Appending appending{.pages = pages_.pages(),
                        .sequences = static_cast<int>(sequences_),
                        .lengths = integers_of(call_.lengths),
                        .new_lengths = integers_of(call_.new_lengths)};
    if (has_rotary()) {
      appending.rotary = {.cos = cell_tensor(call_.rotary_cos),
                          .sin = cell_tensor(call_.rotary_sin),
                          .positions = clamp_to(call_.rotary_cos.shape[0], 0, INT32_MAX),
                          .is_interleaved = call_.interleaved != 0,
                          .first_positions = integers_of(positions().tensor),
                          .name = is_given(call_.positions) ? Fault::Name::kPositions : Fault::Name::kLengths};
    }
    const auto rows = [](const spanattn_tensor& tensor) { return token_tensor(tensor, tensor.rank == 4); };
    const plan::Integers offsets = integers_of(call_.cu_seqlens);
    const int pairs = has_rotary() ? static_cast<int>(call_.rotary_cos.shape[1]) : 0;
    appending.transfers[0] = {.from = rows(call_.k),
                              .to = rows(call_.k_cache),
                              .offsets = offsets,
                              .pairs = pairs,
                              .is_cached = true,
                              .scale = CacheScale(call_.k_scale)};
    appending.transfers[1] = {.from = rows(call_.v),
                              .to = rows(call_.v_cache),
                              .offsets = offsets,
                              .is_cached = true,
                              .scale = CacheScale(call_.v_scale)};
    if (is_given(call_.q)) {
      appending.transfers[2] = {.from = rows(call_.q),
                                .to = rows(call_.rotated_q),
                                .offsets = integers_of(call_.cu_seqlens_q),
                                .pairs = pairs,
                                .shares_position = call_.queries_share_position != 0};
    }
    return appending;
  }

 private:
  static int64_t tokens_in(const spanattn_tensor& tensor) { return tensor.shape[tensor.rank - 3]; }

  static int64_t count_sequences(Argument tokens, Argument offsets) {
    const int64_t batch = tokens.tensor.rank == 4 ? tokens.tensor.shape[0] : 1;
    if (!is_given(offsets.tensor)) return batch;
    if (batch != 1) bad_value(offsets.name, " needs a batch of one, but ", tokens.name, " has shape ", tokens.shape());
    const int64_t count = count_packed(offsets);
    offsets.need_data();
    return count;
  }

  // Without the values that the host cannot read, and without the tokens that such offsets cut.
  [[nodiscard]] Appending known_on_host() const {
    Appending known = appending();
    known.pages = pages_.known_on_host();
    if (is_unreadable(call_.lengths)) known.lengths = {};
    if (is_unreadable(positions().tensor)) known.rotary.first_positions = {};
    if (is_unreadable(call_.cu_seqlens)) known.transfers[0] = {};
    if (is_unreadable(call_.cu_seqlens_q)) known.transfers[2] = {};
    return known;
  }

  [[nodiscard]] spanattn_device device() const { return call_.k_cache.device; }
  [[nodiscard]] bool has_rotary() const { return is_given(call_.rotary_cos) || is_given(call_.rotary_sin); }
  [[nodiscard]] Argument positions() const {
    return is_given(call_.positions) ? Argument{"positions", call_.positions} : Argument{"lengths", call_.lengths};
  }

  // It has `like`'s shape but for its last two sizes.
  void need_vectors(Argument argument, const spanattn_tensor& like, int64_t heads, int64_t size,
                    const char* layout) const {
    std::array shape = std::to_array(like.shape);
    shape[like.rank - 2] = heads;
    shape[like.rank - 1] = size;
    argument.need_shape(std::span(shape).first(like.rank), layout);
    const bool is_like_k = call_.k_cache.dtype == SPANATTN_FLOAT8_E4M3FN && &like != &call_.k_cache;
    if (const int dtype = (is_like_k ? call_.k : call_.k_cache).dtype; argument.tensor.dtype != dtype) {
      bad_type(argument.name, " is ", dtype_name(argument.tensor.dtype), is_like_k ? " but k is " : " but k_cache is ",
               dtype_name(dtype), "; they must have one dtype");
    }
    argument.need_device(device());
    argument.need_data();
  }

  void need_one_each(Argument argument) const {
    argument.need_integers({sequences_}, "[sequences]");
    argument.need_data();
  }

  // Returns the number of sequences.
  [[nodiscard]] int64_t check_tokens() const {
    const Argument k{"k", call_.k};
    for (const Argument& cache : {Argument{"k_cache", call_.k_cache}, Argument{"v_cache", call_.v_cache}}) {
      need_pages(cache);
      need_vectors(cache, call_.k_cache, call_.k_cache.shape[2], cache.from_end(1), "k_cache's but for the head size");
      cache.need_own_elements();
    }
    k.need_tokens();
    const int64_t heads = call_.k_cache.shape[2];
    need_vectors(k, call_.k, heads, call_.k_cache.shape[3], "its tokens with k_cache's heads and head size");
    need_vectors({"v", call_.v}, call_.k, heads, call_.v_cache.shape[3],
                 "k's tokens with v_cache's heads and head size");
    return count_sequences(k, {"cu_seqlens", call_.cu_seqlens});
  }

  void check_rotary() const {
    if (!has_rotary()) {
      if (is_given(call_.q) || is_given(call_.positions)) {
        bad_value(is_given(call_.q) ? "q" : "positions", " is given, which needs rotary_cos and rotary_sin");
      }
      return;
    }
    const Argument cos{"rotary_cos", call_.rotary_cos};
    cos.need_axes(2, 2, "[positions, pairs]");
    cos.need_floating();
    if (cos.from_end(1) > call_.k_cache.shape[3] / 2) {
      bad_value("rotary_cos has shape ", cos.shape(), "; heads of size ", call_.k_cache.shape[3], " have only ",
                call_.k_cache.shape[3] / 2, " pairs");
    }
    for (const Argument& table : {cos, Argument{"rotary_sin", call_.rotary_sin}}) {
      table.need_shape(shape_of(cos.tensor), "that of rotary_cos");
      table.need_dtype({cos.tensor.dtype});
      table.need_device(device());
      table.need_data();
    }
    need_one_each(positions());
  }

  void check_queries() const {
    const Argument q{"q", call_.q};
    const Argument rotated{"rotated_q", call_.rotated_q};
    q.need_tokens();
    need_vectors(q, call_.q, q.from_end(2), call_.k_cache.shape[3], "its tokens and heads with k_cache's head size");
    need_vectors(rotated, call_.q, q.from_end(2), q.from_end(1), "that of q");
    rotated.need_own_elements();
    if (const int64_t count = count_sequences(q, {"cu_seqlens_q", call_.cu_seqlens_q}); count != sequences_) {
      bad_value("q has ", count, " sequences but k has ", sequences_, "; they must be equally many");
    }
  }

  spanattn_appending call_;
  int64_t sequences_;
  CheckedPages pages_;
};

std::string why_unsupported(const spanattn_tensor& tokens) {
  if (tokens.dtype == SPANATTN_FLOAT64) return "it has no float64";
  return tokens.device.type == SPANATTN_HOST ? "" : why_unusable(SPANATTN_SM80, tokens.device);
}

}  // namespace

void append(const spanattn_appending* call) {
  const CheckedAppend checked(call);
  checked.need_integers_on_device();
  const spanattn_appending& given = checked.given();
  const spanattn_device device = given.k_cache.device;
  report_earlier_fault(device);
  if (device.type == SPANATTN_HOST) checked.check_values();
  if (const std::string why = why_unsupported(given.k); !why.empty()) {
    throw Failure(SPANATTN_UNSUPPORTED, "spanattn_append cannot serve this call: " + why);
  }
  if (device.type == SPANATTN_HOST) cpu::append_on_host(checked.appending(), clamp_to(given.threads, 0, INT32_MAX));
#ifdef SPANATTN_WITH_CUDA
  if (device.type == SPANATTN_CUDA) cuda::append_on_device(checked.appending(), device.index, given.stream);
#endif
}

Appending appending_of(const spanattn_appending* call) { return CheckedAppend(call).appending(); }

void check_appended_values(const spanattn_appending* call) { CheckedAppend(call).check_values(); }

}  // namespace spanattn::api

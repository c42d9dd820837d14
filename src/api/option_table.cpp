#include "api/option_table.hpp"

#include <array>
#include <cfloat>
#include <variant>

#include "api/views.hpp"

namespace spanattn::api {
namespace {

struct Context {
  const char* name;
  const Problem& problem;
  const CheckedMask& mask;

  [[nodiscard]] const spanattn_call& call() const { return problem.call; }
};

// Each kind of option has `check`, which also says whether the call uses it.

// Floating numbers on the call's device.
struct TensorOption {
  spanattn_tensor spanattn_call::* field;
  void (*need_shape)(Argument, const Context&);

  [[nodiscard]] bool check(const Context& context) const {
    const Argument argument{context.name, context.call().*field};
    if (!is_given(argument.tensor)) return false;
    argument.need_floating();
    need_shape(argument, context);
    argument.need_device(context.problem.device);
    argument.need_data();
    return true;
  }
};

void need_cells(Argument argument, const Context& context) { argument.need_broadcast_to_scores(context.mask.extent()); }

// Returns its rows.
int64_t need_heads(Argument argument, const Context& context, const char* layout) {
  argument.need_axes(1, 2, layout);
  const int64_t rows = argument.tensor.rank == 2 ? argument.tensor.shape[0] : 1;
  if (const int heads = context.problem.q.heads; argument.from_end(1) != heads || rows > INT32_MAX)
    bad_value(argument.name, " has shape ", argument.shape(), "; it must be ", layout, " with ", heads, " heads");
  return rows;
}

void need_rows_of_heads(Argument argument, const Context& context) {
  need_heads(argument, context, "[heads] or [n, heads]");
}

void need_sequences_of_heads(Argument argument, const Context& context) {
  const int64_t rows = need_heads(argument, context, "[heads] or [sequences, heads]");
  if (const int64_t sequences = context.mask.sequences(); rows != 1 && rows != sequences)
    bad_value(argument.name, " has ", rows, " rows; it must have one for each of the ", sequences, " sequences");
}

void need_cache_scale(Argument argument, const Context& context) {
  argument.need_scale_of(context.call().k, context.mask.sequences());
}

void need_result_by_row(Argument argument, const Context& context) {
  const spanattn_tensor& q = context.call().q;
  argument.need_dtype({q.dtype == SPANATTN_FLOAT64 ? SPANATTN_FLOAT64 : SPANATTN_FLOAT32});
  argument.need_shape(shape_of(q).first(q.rank - 1), "q's shape without its head size");
  argument.need_own_elements();
}

// From 0, which turns it off.
struct NumberOption {
  double spanattn_call::* field;
  double most;
  const char* range;  // in words

  [[nodiscard]] bool check(const Context& context) const {
    const double value = context.call().*field;
    if (!(value >= 0 && value <= most)) bad_value(context.name, " is ", value, "; it must be ", range);
    return value > 0;
  }
};

struct FlagOption {
  int32_t spanattn_call::* field;

  [[nodiscard]] bool check(const Context& context) const { return context.call().*field != 0; }
};

// A member of the enumeration that is named after it.
struct ChoiceOption {
  int64_t spanattn_call::* field;
  int last;

  [[nodiscard]] bool check(const Context& context) const {
    const int64_t value = context.call().*field;
    if (value < 0 || value > last) bad_value(context.name, " is ", value, "; it must be a spanattn_", context.name);
    return value != 0;
  }
};

struct Option {
  const char* name;
  std::variant<TensorOption, NumberOption, FlagOption, ChoiceOption> kind;
  bool is_hint = false;  // a kernel that ignores it is still right
};

constexpr double kBelowOne = 1 - DBL_EPSILON / 2;

constexpr std::array kOptions{
    Option{"bias", TensorOption{&spanattn_call::bias, need_cells}},
    Option{"softcap", NumberOption{&spanattn_call::softcap, FLT_MAX, "positive and finite in float32, or 0 for none"}},
    Option{"alibi_slopes", TensorOption{&spanattn_call::alibi_slopes, need_sequences_of_heads}},
    Option{"sinks", TensorOption{&spanattn_call::sinks, need_rows_of_heads}},
    Option{"dropout_p", NumberOption{&spanattn_call::dropout_p, kBelowOne, "at least 0 and below 1"}},
    Option{"deterministic", FlagOption{&spanattn_call::deterministic}},
    Option{"merges", FlagOption{&spanattn_call::merges}},
    Option{"precision", ChoiceOption{&spanattn_call::precision, SPANATTN_8BIT}, /*is_hint=*/true},
    Option{"k_scale", TensorOption{&spanattn_call::k_scale, need_cache_scale}},
    Option{"v_scale", TensorOption{&spanattn_call::v_scale, need_cache_scale}},
    Option{"cache_layout", ChoiceOption{&spanattn_call::cache_layout, SPANATTN_FLASH_MLA}},
    Option{"max_scores", TensorOption{&spanattn_call::max_scores, need_result_by_row}},
};

}  // namespace

OptionNames check_option_table(const Problem& problem, const CheckedMask& mask) {
  OptionNames in_use;
  for (const Option& option : kOptions) {
    const auto check = [&](const auto& kind) { return kind.check({option.name, problem, mask}); };
    if (std::visit(check, option.kind) && !option.is_hint) in_use.add(option.name);
  }
  return in_use;
}

OptionNames all_options() {
  OptionNames names;
  for (const Option& option : kOptions) names.add(option.name);
  return names;
}

}  // namespace spanattn::api

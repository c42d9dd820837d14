#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

namespace spanattn {

// Some rows of api/option_table.cpp, by the names of their fields in spanattn_call.
class OptionNames {
 public:
  constexpr OptionNames() = default;
  constexpr OptionNames(std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) add(name);
  }

  constexpr void add(std::string_view name) { names_.at(count_++) = name; }

  [[nodiscard]] constexpr const std::string_view* begin() const { return names_.data(); }
  [[nodiscard]] constexpr const std::string_view* end() const { return names_.data() + count_; }

  [[nodiscard]] constexpr bool has(std::string_view name) const { return std::ranges::find(*this, name) != end(); }
  [[nodiscard]] bool has_all(const OptionNames& other) const {
    return std::ranges::all_of(other, [&](std::string_view name) { return has(name); });
  }
  [[nodiscard]] bool has_any(const OptionNames& other) const {
    return std::ranges::find_first_of(*this, other) != end();
  }

  constexpr OptionNames operator|(OptionNames other) const {
    for (const std::string_view name : *this) other.add(name);
    return other;
  }

 private:
  std::array<std::string_view, 24> names_{};
  size_t count_ = 0;
};

}  // namespace spanattn

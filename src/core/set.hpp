#pragma once

#include <cstdint>
#include <initializer_list>

namespace spanattn {

// Of an enumeration's first 32 members. It has no complement, so that a new member belongs to no set until it is named.
template <class Member>
class Set {
 public:
  constexpr Set() = default;
  constexpr Set(std::initializer_list<Member> members) {
    for (const Member member : members) add(member);
  }

  constexpr void add(Member member, bool condition = true) { bits_ |= condition ? bit_of(member) : 0; }

  [[nodiscard]] constexpr bool has(Member member) const { return (bits_ & bit_of(member)) != 0; }
  [[nodiscard]] constexpr bool has_all(Set other) const { return (other.bits_ & ~bits_) == 0; }
  [[nodiscard]] constexpr bool has_any(Set other) const { return (other.bits_ & bits_) != 0; }

  constexpr Set operator|(Set other) const { return with_bits(bits_ | other.bits_); }
  constexpr Set operator-(Set other) const { return with_bits(bits_ & ~other.bits_); }

 private:
  static constexpr uint32_t bit_of(Member member) {
    const auto index = static_cast<uint32_t>(member);
    return index < 32 ? 1U << index : 0;
  }
  static constexpr Set with_bits(uint32_t bits) {
    Set set;
    set.bits_ = bits;
    return set;
  }

  uint32_t bits_ = 0;
};

}  // namespace spanattn

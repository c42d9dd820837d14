// The caller's structs that have a `size`, which may come from an earlier or a later header than this library's.
#pragma once

#include <spanattn/spanattn.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/error.hpp"

namespace spanattn::api {

// Where each struct ended in its first release. These never change: a struct that grows needs nothing here.
constexpr size_t released_size(const spanattn_term*) {
  return offsetof(spanattn_term, kinds) + sizeof(spanattn_tensor);
}
constexpr size_t released_size(const spanattn_mask*) {
  return offsetof(spanattn_mask, k_lens) + sizeof(spanattn_tensor);
}
constexpr size_t released_size(const spanattn_gradients*) {
  return offsetof(spanattn_gradients, accumulate) + sizeof(int32_t);
}
constexpr size_t released_size(const spanattn_part*) { return offsetof(spanattn_part, total_heads) + sizeof(int64_t); }
constexpr size_t released_size(const spanattn_call*) {
  return offsetof(spanattn_call, first_slots) + sizeof(spanattn_tensor);
}
constexpr size_t released_size(const spanattn_appending*) {
  return offsetof(spanattn_appending, threads) + sizeof(int64_t);
}
constexpr size_t released_size(const spanattn_merging*) {
  return offsetof(spanattn_merging, threads) + sizeof(int64_t);
}
constexpr size_t released_size(const spanattn_block_choice*) {
  return offsetof(spanattn_block_choice, threads) + sizeof(int64_t);
}
constexpr size_t released_size(const spanattn_dispatch*) {
  return offsetof(spanattn_dispatch, reason) + sizeof(spanattn_dispatch::reason);
}

// How many of the struct's bytes both the caller and this library have.
template <class Struct>
size_t shared_size(const char* name, const Struct* given) {
  if (given == nullptr) bad_value(name, " is null");
  if (given->size < released_size(given)) {
    bad_value(name, ".size is ", given->size, "; set it to the struct's size, ", sizeof(Struct));
  }
  return std::min<size_t>(given->size, sizeof(Struct));
}

// Fields that the caller lacks are zero in the copy. Those that this library lacks must be zero: none is ignored.
template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  const size_t shared = shared_size(name, given);
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  if (!std::ranges::all_of(bytes.subspan(shared), [](char byte) { return byte == 0; })) {
    bad_value(name, " sets fields that this version of spanattn does not have");
  }
  Struct copy{};
  std::memcpy(&copy, given, shared);
  return copy;
}

// Fields that the caller lacks are dropped. Its `size`, and the fields that this library lacks, stay as they are.
template <class Struct>
void write_struct(const char* name, Struct result, Struct* given) {
  const size_t shared = shared_size(name, given);
  result.size = given->size;
  std::memcpy(given, &result, shared);
}

}  // namespace spanattn::api

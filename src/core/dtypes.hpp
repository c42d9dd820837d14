// The element types, on the host. Code that has none for a dtype refuses it, and never reads it as another.
#pragma once

#include <spanattn/spanattn.h>

#include <initializer_list>
#include <utility>

#include "core/error.hpp"

namespace spanattn {

constexpr const char* dtype_name(int dtype) {
  switch (dtype) {
    case SPANATTN_ABSENT: return "absent";
    case SPANATTN_BFLOAT16: return "bfloat16";
    case SPANATTN_FLOAT16: return "float16";
    case SPANATTN_FLOAT32: return "float32";
    case SPANATTN_FLOAT64: return "float64";
    case SPANATTN_INT32: return "int32";
    case SPANATTN_INT64: return "int64";
    case SPANATTN_BOOL: return "bool";
    case SPANATTN_INT8: return "int8";
    case SPANATTN_FLOAT8_E4M3FN: return "float8_e4m3fn";
    default: return "of an unsupported dtype";
  }
}

[[noreturn]] inline void refuse_dtype(int dtype) {
  bad_type("a tensor is ", dtype_name(dtype), ", which no kernel reads");
}

template <class Choice>
Choice for_dtype(int dtype, std::initializer_list<std::pair<spanattn_dtype, Choice>> choices) {
  for (const auto& [own, choice] : choices) {
    if (own == dtype) return choice;
  }
  refuse_dtype(dtype);
}

inline int element_bytes(int dtype) {
  return for_dtype<int>(dtype, {{SPANATTN_BFLOAT16, 2},
                                {SPANATTN_FLOAT16, 2},
                                {SPANATTN_FLOAT32, 4},
                                {SPANATTN_INT8, 1},
                                {SPANATTN_FLOAT8_E4M3FN, 1}});
}

}  // namespace spanattn

# AddressSanitizer and UndefinedBehaviorSanitizer for everything, and the coverage that guides libFuzzer.

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "SPANATTN_SANITIZE needs clang, for libFuzzer; set CMAKE_CXX_COMPILER.")
endif()
# Tracing comparisons would make the kernels' loops many times slower.
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined,fuzzer-no-link
                    -fno-sanitize-recover=all -fno-sanitize-coverage=trace-cmp)
add_link_options(-fsanitize=address,undefined)

# AddressSanitizer and UndefinedBehaviorSanitizer for everything, and the coverage that guides libFuzzer.

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "SPANATTN_SANITIZE needs clang, for libFuzzer; set CMAKE_CXX_COMPILER.")
endif()
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
# Tracing comparisons would make the kernels' loops many times slower.
add_compile_options(-fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth)
# Checked loops do not vectorise, and unrolled they take minutes to compile.
add_compile_options(-Wno-pass-failed "SHELL:-mllvm -pragma-unroll-threshold=1")

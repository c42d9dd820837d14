# The CPU back end, and one build of its kernels for each instruction-set level.

find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(spanattn_objects PRIVATE
  src/cpu/append.cpp
  src/cpu/backward.cpp
  src/cpu/backward_jobs.cpp
  src/cpu/bundle.cpp
  src/cpu/forward.cpp
  src/cpu/key_reader.cpp
  src/cpu/levels.cpp
  src/cpu/listed.cpp
  src/cpu/merge.cpp
  src/cpu/processor.cpp
  src/cpu/threads.cpp
  src/cpu/tiles.cpp
  src/cpu/top_blocks.cpp)
target_link_libraries(spanattn_objects PUBLIC OpenMP::OpenMP_CXX)

# Named as in src/cpu/levels.cpp. The remaining arguments are the compiler's flags.
function(add_cpu_level level lanes per_word)
  add_library(spanattn_${level} OBJECT src/cpu/simd/level.cpp)
  target_include_directories(spanattn_${level} PRIVATE include src)
  target_compile_definitions(spanattn_${level} PRIVATE
    SPANATTN_LEVEL=${level} SPANATTN_LANES=${lanes} SPANATTN_PER_WORD=${per_word})
  # Vectors never cross from one build to another, so the ABI for passing them does not matter.
  target_compile_options(spanattn_${level} PRIVATE -ffp-contract=fast -fopenmp-simd -Wno-psabi ${ARGN})
  target_sources(spanattn_objects INTERFACE $<TARGET_OBJECTS:spanattn_${level}>)
  set(cpu_levels ${cpu_levels} ${level} PARENT_SCOPE)
endfunction()

add_cpu_level(baseline 4 1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  set(amx ${avx512_bf16} -mamx-tile -mamx-bf16)
  if(SPANATTN_EMULATE_AVX512)
    set(avx512 ${avx2})
    set(avx512_bf16 ${avx2})
    set(amx ${avx2} -DSPANATTN_EMULATE_AVX512)
    target_compile_definitions(spanattn_objects PUBLIC SPANATTN_EMULATE_AVX512)
    # It stands for hardware, so it is fast in any build. AddressSanitizer still checks its calls of memcpy.
    target_sources(spanattn_objects PRIVATE src/cpu/simd/amx_emulation.cpp)
    set_source_files_properties(src/cpu/simd/amx_emulation.cpp PROPERTIES
      COMPILE_OPTIONS "${avx2};-O2;-fno-sanitize=all;-fno-builtin-memcpy")
  endif()
  add_cpu_level(avx2 8 1 ${avx2})
  add_cpu_level(avx512 16 1 ${avx512})
  add_cpu_level(avx512_bf16 16 2 ${avx512_bf16})
  add_cpu_level(amx 16 2 ${amx} -DSPANATTN_AMX)
endif()

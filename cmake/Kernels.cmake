# The CUDA sources.

# All but sm90's kernels are translated once, and assembled for each family. The driver compiles the PTX for any other.
set(sm90_code --generate-code=arch=compute_90a,code=sm_90a)
set(sm80_code --gpu-architecture=compute_80 --gpu-code=compute_80,sm_80,sm_90)
set(sm80_large_code ${sm80_code})  # which no device of compute capability 12 has room for, or needs
# Those that start early, or add vectors atomically, are translated again for the GPUs that can.
set(early_code --generate-code=arch=compute_80,code=sm_80 --generate-code=arch=compute_90,code=compute_90
  --generate-code=arch=compute_90,code=sm_90)
set(fp8_code --gpu-architecture=compute_89 --gpu-code=compute_89,sm_89,sm_90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND sm80_code ,sm_100,sm_120)
  string(APPEND sm80_large_code ,sm_100)
  string(APPEND fp8_code ,sm_100,sm_120)
  list(APPEND early_code --generate-code=arch=compute_90,code=sm_100 --generate-code=arch=compute_90,code=sm_120)
endif()

# The attention kernels are the table's rows.
set(table ${PROJECT_SOURCE_DIR}/src/route/table.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
set(row_pattern "GPU_KERNEL\\(([a-z0-9_]+), ([a-z0-9]+)::([A-Za-z0-9]+)\\)")
file(READ ${table} rows)
string(REGEX MATCHALL "${row_pattern}" rows "${rows}")

# Kernels of one kind share a file, since reading the headers is a third of a lone kernel's compile time. Larger files
# would leave cores idle, and the driver compiles all of a file's PTX at once.
set(generated ${PROJECT_BINARY_DIR}/generated)
foreach(row IN LISTS rows)
  string(REGEX MATCH "${row_pattern}" row ${row})
  set(folder ${CMAKE_MATCH_1})
  set(backend ${CMAKE_MATCH_2})
  set(config ${CMAKE_MATCH_3})
  string(REGEX MATCH "General|Only|Fp8|Int8|Large|Listed|E4m3" kind ${config})
  set(code ${${backend}_code})
  if(kind MATCHES "Large|Int8")
    set(code ${sm80_large_code})
  elseif(kind STREQUAL "Fp8")
    set(code ${fp8_code})
  elseif(folder MATCHES "decode|sm80_latent|listed_backward")
    set(code ${early_code})
  endif()
  foreach(dtype SPANATTN_BFLOAT16 SPANATTN_FLOAT16)
    set(name ${backend}_${config}_${dtype})
    if(name MATCHES "${SPANATTN_KERNEL_FILTER}")
      set(file ${folder}${kind}_${dtype}.cu)
      list(APPEND files ${file})
      set(folder_of_${file} ${folder})
      set_source_files_properties(${generated}/${file} PROPERTIES COMPILE_OPTIONS "${code}")
      string(APPEND definitions_in_${file}
        "KernelImage ${name}() { return ${backend}::compiled<${dtype}, ${backend}::${config}>(); }\n")
      string(APPEND declarations "KernelImage ${name}();\n")
      string(APPEND entries "{{\"${backend}::${config}\", ${dtype}}, ${name}()},\n")
    endif()
  endforeach()
endforeach()
list(REMOVE_DUPLICATES files)
foreach(file IN LISTS files)
  set(folder ${folder_of_${file}})
  set(definitions "${definitions_in_${file}}")
  file(CONFIGURE OUTPUT ${generated}/${file} CONTENT [[
#include "cuda/kernels/@folder@/kernel.cuh"
namespace spanattn::cuda {
// NOLINTBEGIN(misc-use-internal-linkage,readability-identifier-naming): kernel_images.cpp declares these.
@definitions@// NOLINTEND(misc-use-internal-linkage,readability-identifier-naming)
}
]])
  target_sources(spanattn_objects PRIVATE ${generated}/${file})
endforeach()
file(CONFIGURE OUTPUT ${generated}/kernel_images.cpp CONTENT [[
#include "cuda/kernels/image.hpp"
namespace spanattn::cuda {
@declarations@const KernelImages& kernel_images() {
static const KernelImages images{
@entries@};
return images;
}
}
]])

set(small_kernels append.cu backward_rows.cu copy.cu list_jobs.cu merge.cu planner.cu top_blocks.cu)
set(early_kernels audit.cu merge_splits.cu)
list(TRANSFORM small_kernels PREPEND src/cuda/support/)
list(TRANSFORM early_kernels PREPEND src/cuda/support/)
set_source_files_properties(${small_kernels} PROPERTIES COMPILE_OPTIONS "${sm80_code}")
set_source_files_properties(${early_kernels} PROPERTIES COMPILE_OPTIONS "${early_code}")
set_source_files_properties(src/cuda/support/side_passes.cu PROPERTIES COMPILE_OPTIONS "${sm90_code}")
set_source_files_properties(src/cuda/support/quantise.cu PROPERTIES COMPILE_OPTIONS
  "${early_code};--generate-code=arch=compute_89,code=sm_89")
target_sources(spanattn_objects PRIVATE
  ${small_kernels}
  ${early_kernels}
  ${generated}/kernel_images.cpp
  src/cuda/host/backward_pass.cpp
  src/cuda/host/device.cpp
  src/cuda/host/fault_records.cpp
  src/cuda/host/forward_pass.cpp
  src/cuda/host/grid.cpp
  src/cuda/host/launch.cpp
  src/cuda/host/runtime.cpp
  src/cuda/host/tensor_map.cpp
  src/cuda/kernels/sm90_backward/launch.cpp
  src/cuda/kernels/sm90_eight_bit/launch.cpp
  src/cuda/kernels/sm90_forward/launch.cpp
  src/cuda/kernels/sm90_latent/launch.cpp
  src/cuda/support/quantise.cu
  src/cuda/support/side_passes.cu)
target_compile_definitions(spanattn_objects PRIVATE SPANATTN_WITH_CUDA)
target_compile_options(spanattn_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v;-Xfatbin=-compress-all>")
target_link_libraries(spanattn_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(spanattn_objects PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/check-ptxas.sh)

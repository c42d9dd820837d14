# The CUDA sources, and the table of kernels.

# Named as in src/cuda/*/*/config.hpp.
set(sm90_forward kHead64 kHead64Sparse kHead128 kHead128Sparse kHead128Paired kHead192 kHead256
  kHead64General kHead128General kHead192General kHead256General)
set(sm90_backward kBackward64 kBackward128 kBackward192 kBackward256
  kBackward64General kBackward128General kBackward192General kBackward256General)
set(sm80_forward kForward64Large kForward128Large kForward64 kForward128 kForward192 kForward256
  kForward64General kForward128General kForward192General kForward256General)
set(sm80_backward kBackward64Large kBackward128Large kBackward256Large ${sm90_backward})
set(sm80_decode kDecode64 kDecode128 kDecode192 kDecode256)

# All but sm90's kernels are translated once, and assembled for each family. The driver compiles the PTX for any other.
set(sm90_code --generate-code=arch=compute_90a,code=sm_90a)
set(sm80_code --gpu-architecture=compute_80 --gpu-code=compute_80,sm_80,sm_90)
set(sm80_large_code ${sm80_code})  # which no device of compute capability 12 has room for
# Those that start early are translated again for the GPUs that can.
set(early_code --generate-code=arch=compute_80,code=sm_80 --generate-code=arch=compute_90,code=compute_90
  --generate-code=arch=compute_90,code=sm_90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND sm80_code ,sm_120)
  list(APPEND early_code --generate-code=arch=compute_90,code=sm_120)
endif()

# Kernels of one kind share a file, since reading the headers is a third of a lone kernel's compile time. Larger files
# would leave cores idle, and the driver compiles all of a file's PTX at once.
set(generated ${PROJECT_BINARY_DIR}/generated)
foreach(backend sm90 sm80)
  foreach(pass forward backward decode)
    set(table "")
    set(files "")
    foreach(config IN LISTS ${backend}_${pass})
      string(REGEX MATCH "General|Large" kind ${config})
      set(code ${${backend}_code})
      if(kind STREQUAL Large)
        set(code ${sm80_large_code})
      elseif(pass STREQUAL decode)
        set(code ${early_code})
      endif()
      foreach(dtype SPANATTN_BFLOAT16 SPANATTN_FLOAT16)
        if("${backend}_${config}_${dtype}" MATCHES "${SPANATTN_KERNEL_FILTER}")
          set(file ${backend}_${pass}${kind}_${dtype}.cu)
          list(APPEND files ${file})
          set_source_files_properties(${generated}/${file} PROPERTIES COMPILE_OPTIONS "${code}")
          string(APPEND instances_${file} "template cuda::KernelImage ${pass}_kernel<${dtype}, ${config}>();\n")
          string(APPEND table "${pass}_kernel<${dtype}, ${config}>(),\n")
        endif()
      endforeach()
    endforeach()
    list(REMOVE_DUPLICATES files)
    foreach(file IN LISTS files)
      set(instances "${instances_${file}}")
      file(CONFIGURE OUTPUT ${generated}/${file} CONTENT [[
#include "cuda/@backend@/@pass@/kernel.cuh"
namespace spanattn::@backend@ {
@instances@}
]])
      target_sources(spanattn_objects PRIVATE ${generated}/${file})
    endforeach()
    file(CONFIGURE OUTPUT ${generated}/${backend}_${pass}_kernels.inc CONTENT "${table}")
  endforeach()
endforeach()

set(small_kernels src/cuda/aligned.cu src/cuda/append.cu src/cuda/backward_rows.cu
  src/cuda/merge.cu src/cuda/planner.cu)
set_source_files_properties(src/cuda/audit.cu src/cuda/merge_splits.cu PROPERTIES COMPILE_OPTIONS "${early_code}")
set_source_files_properties(${small_kernels} PROPERTIES COMPILE_OPTIONS "${sm80_code}")
target_sources(spanattn_objects PRIVATE
  ${small_kernels}
  src/cuda/audit.cu
  src/cuda/backward_pass.cpp
  src/cuda/decode_launch.cpp
  src/cuda/fault_records.cpp
  src/cuda/forward_pass.cpp
  src/cuda/launch.cpp
  src/cuda/merge_splits.cu
  src/cuda/runtime.cpp
  src/cuda/sm80/backend.cpp
  src/cuda/sm90/backend.cpp
  src/cuda/sm90/tensor_map.cpp
  src/cuda/work_sharing.cpp)
target_include_directories(spanattn_objects PRIVATE ${generated})
target_compile_definitions(spanattn_objects PRIVATE SPANATTN_WITH_CUDA)
target_compile_options(spanattn_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v;-Xfatbin=-compress-all>")
target_link_libraries(spanattn_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(spanattn_objects PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/check-ptxas.sh)

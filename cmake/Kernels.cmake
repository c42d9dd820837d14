# The CUDA sources, and one object file for each row of the kernel table.

# Named as in src/cuda/sm90/config.hpp.
set(forward_configs kHead64 kHead64Sparse kHead128 kHead128Sparse kHead128Paired kHead192 kHead256)

set(generated ${PROJECT_BINARY_DIR}/generated)
set(table "")
foreach(config IN LISTS forward_configs)
  foreach(dtype SPANATTN_BFLOAT16 SPANATTN_FLOAT16)
    if("${config}_${dtype}" MATCHES "${SPANATTN_KERNEL_FILTER}")
      set(source ${generated}/forward_${config}_${dtype}.cu)
      file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "cuda/sm90/forward/kernel.cuh"
template spanattn::sm90::ForwardKernel spanattn::sm90::forward_kernel<@dtype@, spanattn::sm90::@config@>();
]])
      target_sources(spanattn_objects PRIVATE ${source})
      string(APPEND table "forward_kernel<${dtype}, ${config}>(),\n")
    endif()
  endforeach()
endforeach()
file(CONFIGURE OUTPUT ${generated}/sm90_forward_kernels.inc CONTENT "${table}")

target_sources(spanattn_objects PRIVATE
  src/cuda/aligned.cu
  src/cuda/planner.cu
  src/cuda/runtime.cpp
  src/cuda/sm90/backend.cpp
  src/cuda/sm90/tensor_map.cpp)
target_include_directories(spanattn_objects PRIVATE ${generated})
target_compile_definitions(spanattn_objects PRIVATE SPANATTN_WITH_CUDA)
target_compile_options(spanattn_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v>")
target_link_libraries(spanattn_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(spanattn_objects PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/check-ptxas.sh)

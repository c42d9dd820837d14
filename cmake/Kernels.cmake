# The CUDA sources, and one object file for each row of the kernel table.

# Named as in src/cuda/sm90/*/config.hpp.
set(forward_configs kHead64 kHead64Sparse kHead128 kHead128Sparse kHead128Paired kHead192 kHead256
  kHead64General kHead128General kHead192General kHead256General)
set(backward_configs kBackward64 kBackward128 kBackward192 kBackward256
  kBackward64General kBackward128General kBackward192General kBackward256General)

set(generated ${PROJECT_BINARY_DIR}/generated)
foreach(pass forward backward)
  set(table "")
  foreach(config IN LISTS ${pass}_configs)
    foreach(dtype SPANATTN_BFLOAT16 SPANATTN_FLOAT16)
      if("${config}_${dtype}" MATCHES "${SPANATTN_KERNEL_FILTER}")
        set(source ${generated}/${pass}_${config}_${dtype}.cu)
        file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "cuda/sm90/@pass@/kernel.cuh"
namespace spanattn::sm90 {
template decltype(@pass@_kernel<@dtype@, @config@>()) @pass@_kernel<@dtype@, @config@>();
}
]])
        target_sources(spanattn_objects PRIVATE ${source})
        string(APPEND table "${pass}_kernel<${dtype}, ${config}>(),\n")
      endif()
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/sm90_${pass}_kernels.inc CONTENT "${table}")
endforeach()

target_sources(spanattn_objects PRIVATE
  src/cuda/aligned.cu
  src/cuda/backward_rows.cu
  src/cuda/planner.cu
  src/cuda/runtime.cpp
  src/cuda/sm90/backend.cpp
  src/cuda/sm90/backward/host.cpp
  src/cuda/sm90/forward/host.cpp
  src/cuda/sm90/launch.cpp
  src/cuda/sm90/tensor_map.cpp)
target_include_directories(spanattn_objects PRIVATE ${generated})
target_compile_definitions(spanattn_objects PRIVATE SPANATTN_WITH_CUDA)
target_compile_options(spanattn_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v;-Xfatbin=-compress-all>")
target_link_libraries(spanattn_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(spanattn_objects PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/check-ptxas.sh)

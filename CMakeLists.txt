cmake_minimum_required(VERSION 3.26)
project(spanattn VERSION 0.1.0 LANGUAGES CXX)

option(SPANATTN_CUDA "Build the GPU back end if nvcc is found" ON)
option(SPANATTN_EMULATE_AVX512 "For tests: build the AVX-512 levels out of AVX2 instructions" OFF)
option(SPANATTN_SANITIZE "For tests: build with sanitizers, and build the fuzzer" OFF)
option(SPANATTN_TESTS "Build the C++ tests" OFF)
set(SPANATTN_KERNEL_FILTER "" CACHE STRING "Build only the kernels whose names match this expression, as sm90_kHead128.*BFLOAT16")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(SPANATTN_SANITIZE)
  include(cmake/Sanitizers.cmake)
endif()

if(SPANATTN_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(SPANATTN_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # cmake/Kernels.cmake gives each file its own
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # Or CMake prefers the runtime of any other toolkit in the system's folders, which may need a newer driver.
  list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  find_package(CUDAToolkit 12.4 REQUIRED)
else()
  message(WARNING "Building without CUDA: the library will have no GPU back end.")
endif()

# Objects, so that the tests can reach what the shared library hides.
add_library(spanattn_objects OBJECT
  src/api/append.cpp
  src/api/c_api.cpp
  src/api/call.cpp
  src/api/devices.cpp
  src/api/expression.cpp
  src/api/faults.cpp
  src/api/mask.cpp
  src/api/merge.cpp
  src/api/option_table.cpp
  src/api/options.cpp
  src/api/pages.cpp
  src/api/passes.cpp
  src/api/stored_keys.cpp
  src/api/top_blocks.cpp
  src/api/views.cpp
  src/plan/balance.cpp
  src/plan/fit.cpp
  src/plan/geometry.cpp
  src/plan/host_planner.cpp
  src/plan/neighborhood.cpp
  src/plan/plan.cpp
  src/plan/radial.cpp
  src/route/backends.cpp
  src/route/decode_sharing.cpp
  src/route/needs.cpp
  src/route/purpose.cpp
  src/route/relay_legs.cpp
  src/route/route.cpp
  src/route/table.cpp
  src/route/work_sharing.cpp
  src/route/workspace.cpp)
target_include_directories(spanattn_objects PUBLIC include src)
target_compile_definitions(spanattn_objects PRIVATE SPANATTN_VERSION="${PROJECT_VERSION}")
# A fused multiply-add would move the neighbourhood mask's float32 comparisons.
set_source_files_properties(src/plan/neighborhood.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

include(cmake/Cpu.cmake)
if(CUDAToolkit_FOUND)
  include(cmake/Kernels.cmake)
endif()

add_library(spanattn SHARED)
add_library(spanattn::spanattn ALIAS spanattn)
target_link_libraries(spanattn PRIVATE spanattn_objects)
target_include_directories(spanattn INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# Not the project's version: this one changes only if a program built against an earlier header can no longer run.
set_target_properties(spanattn PROPERTIES SOVERSION 0)
# Keeps the static CUDA runtime, and a wheel's static libstdc++, from meeting torch's.
target_link_options(spanattn PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/spanattn)
write_basic_package_version_file(spanattnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS spanattn EXPORT package LIBRARY COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT package NAMESPACE spanattn:: FILE spanattnConfig.cmake DESTINATION ${package_folder} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/spanattnConfigVersion.cmake DESTINATION ${package_folder} COMPONENT library)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)

# A wheel cannot hold links, so there the file itself has the plain name. install(FILES) would leave it its build RPATH.
install(TARGETS spanattn LIBRARY DESTINATION spanattn COMPONENT python EXCLUDE_FROM_ALL NAMELINK_SKIP)
install(CODE [[
  set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/spanattn")
  file(RENAME "${folder}/$<TARGET_FILE_NAME:spanattn>" "${folder}/$<TARGET_LINKER_FILE_NAME:spanattn>")
]] COMPONENT python EXCLUDE_FROM_ALL)

if(SPANATTN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

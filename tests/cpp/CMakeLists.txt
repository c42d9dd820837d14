include(FetchContent)
include(GoogleTest)
# The system's, if it has one.
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(spanattn_tests api_test.cpp audit_test.cpp cpu_test.cpp dropout_test.cpp fuzzed_call_test.cpp
  numbers_test.cpp planner_test.cpp quantised_test.cpp route_test.cpp splits_test.cpp structs_test.cpp
  video_masks_test.cpp)
target_compile_definitions(spanattn_tests PRIVATE SPANATTN_DOCS="${PROJECT_SOURCE_DIR}/docs")
target_link_libraries(spanattn_tests PRIVATE spanattn_objects GTest::gtest_main GTest::gmock)
# Most of a file's compile time goes to GoogleTest's headers, and optimising further costs more than it saves.
set_target_properties(spanattn_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(spanattn_tests PRIVATE -O1)
gtest_discover_tests(spanattn_tests DISCOVERY_TIMEOUT 60)

if(SPANATTN_SANITIZE)
  target_compile_options(spanattn_tests PRIVATE -fno-sanitize=fuzzer-no-link)
  add_executable(spanattn_fuzzer api_fuzzer.cpp)
  target_link_libraries(spanattn_fuzzer PRIVATE spanattn_objects -fsanitize=fuzzer)
  return()
endif()

enable_language(C)
add_executable(released_program released/program.c)
target_compile_options(released_program PRIVATE -Wall -Wextra)
target_link_libraries(released_program PRIVATE spanattn m)
add_test(NAME Released.ProgramGetsTheSameResults COMMAND released_program ${CMAKE_CURRENT_SOURCE_DIR}/released/results.txt)
# Higher levels round bfloat16 at more steps.
set_tests_properties(Released.ProgramGetsTheSameResults PROPERTIES ENVIRONMENT SPANATTN_CPU_LEVEL=baseline)
add_test(NAME Released.LibraryKeepsItsNames COMMAND
  ${CMAKE_CURRENT_SOURCE_DIR}/check-names.sh ${CMAKE_COMMAND} ${CMAKE_READELF} ${PROJECT_BINARY_DIR})

add_test(NAME Example.InstallsTheLibrary COMMAND
  ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component library --prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
set_tests_properties(Example.InstallsTheLibrary PROPERTIES FIXTURES_SETUP installed)

# Builds an example as a user's project would, and runs it.
function(add_example_test folder program)
  add_test(NAME Example.${program} COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/${folder} ${CMAKE_CURRENT_BINARY_DIR}/examples/${folder}
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${CMAKE_CURRENT_BINARY_DIR}/installed
    --test-command ${program})
  set_tests_properties(Example.${program} PROPERTIES FIXTURES_REQUIRED installed ${ARGN})
endfunction()

add_example_test(c causal PASS_REGULAR_EXPRESSION "means: 0.0 0.5 1.0 3.0 3.5 4.0 4.5\n")
add_example_test(cpp gradients)

# Listed so that it is linted.
add_library(multiply_adds OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/multiply_adds.cpp)
target_compile_definitions(multiply_adds PRIVATE SPANATTN_LEVEL=baseline SPANATTN_LANES=4 SPANATTN_PER_WORD=1)
target_include_directories(multiply_adds PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(multiply_adds PRIVATE OpenMP::OpenMP_CXX)

if(CMAKE_BUILD_TYPE STREQUAL "Release")
  foreach(level IN LISTS cpu_levels)
    add_test(NAME Level.SharesNoCode/${level} COMMAND
      ${CMAKE_CURRENT_SOURCE_DIR}/check-level.sh ${CMAKE_NM} ${level} $<TARGET_OBJECTS:spanattn_${level}>)
  endforeach()
endif()

include(FetchContent)
include(GoogleTest)
# The system's, if it has one.
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(spanattn_tests api_test.cpp cpu_test.cpp dropout_test.cpp planner_test.cpp)
target_link_libraries(spanattn_tests PRIVATE spanattn_objects GTest::gtest_main GTest::gmock)
gtest_discover_tests(spanattn_tests)

if(SPANATTN_SANITIZE)
  add_executable(spanattn_fuzzer api_fuzzer.cpp)
  target_link_libraries(spanattn_fuzzer PRIVATE spanattn_objects -fsanitize=fuzzer)
  add_test(NAME Fuzzer.SeededRun COMMAND spanattn_fuzzer -seed=1 -runs=3000 -max_len=600 -len_control=0)
elseif(CMAKE_BUILD_TYPE STREQUAL "Release")
  foreach(level IN LISTS cpu_levels)
    add_test(NAME Level.SharesNoCode/${level} COMMAND
      ${CMAKE_CURRENT_SOURCE_DIR}/check-level.sh ${CMAKE_NM} ${level} $<TARGET_OBJECTS:spanattn_${level}>)
  endforeach()
endif()

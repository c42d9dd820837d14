include(FetchContent)
include(GoogleTest)
# The system's, if it has one.
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(spanattn_tests api_test.cpp planner_test.cpp)
target_link_libraries(spanattn_tests PRIVATE spanattn_objects GTest::gtest_main GTest::gmock)
gtest_discover_tests(spanattn_tests)

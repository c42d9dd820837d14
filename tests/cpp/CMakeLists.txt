include(GoogleTest)
find_package(GTest REQUIRED)

add_executable(spanattn_tests api_test.cpp planner_test.cpp)
target_link_libraries(spanattn_tests PRIVATE spanattn_objects GTest::gtest_main GTest::gmock)
gtest_discover_tests(spanattn_tests)

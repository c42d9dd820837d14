cmake_minimum_required(VERSION 3.20)
project(causal LANGUAGES C)

find_package(spanattn 0.1 REQUIRED)
add_executable(causal causal.c)
target_link_libraries(causal PRIVATE spanattn::spanattn)

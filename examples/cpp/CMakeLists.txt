cmake_minimum_required(VERSION 3.20)
project(gradients LANGUAGES CXX)

find_package(spanattn 0.1 REQUIRED)
add_executable(gradients gradients.cpp)
target_compile_features(gradients PRIVATE cxx_std_20)
target_link_libraries(gradients PRIVATE spanattn::spanattn)

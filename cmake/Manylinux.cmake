# The toolchain of `make wheel`: conda-forge's g++ with the headers and libraries of glibc 2.28, which is what torch needs.

file(GLOB compiler ${CMAKE_CURRENT_LIST_DIR}/../.venv/manylinux/bin/*-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER ${compiler})
set(CMAKE_CUDA_HOST_COMPILER ${compiler})
# The libstdc++ of such a system is too old for C++20. libgomp stays shared, so that torch's threads are ours too.
set(CMAKE_SHARED_LINKER_FLAGS_INIT -static-libstdc++)
# This compiler puts its own folder in every RPATH. CMake removes an RPATH on installing only if it has added to it.
set(CMAKE_BUILD_RPATH ${CMAKE_BINARY_DIR})

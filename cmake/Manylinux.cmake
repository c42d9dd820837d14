# The toolchain of `make wheel`: conda-forge's g++ with the headers and libraries of glibc 2.28, which is what torch needs.

file(GLOB compiler ${CMAKE_CURRENT_LIST_DIR}/../.venv/manylinux/bin/*-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER ${compiler})
set(CMAKE_CUDA_HOST_COMPILER ${compiler})
# The libstdc++ of such a system is too old for C++20. libgomp stays shared, so that torch's threads are ours too.
# conda-forge's own specs would put the compiler's folder in the RPATH.
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-static-libstdc++ -specs=builtin.specs")

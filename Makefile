# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
JOBS ?= $(shell nproc)
# A folder with clang and its runtimes, for the sanitizers and libFuzzer.
CLANG_PREFIX ?= $(CURDIR)/.venv/clang
FUZZ_SECONDS ?= 600
# Each process takes its own share of a GPU's memory.
PYTEST_JOBS ?= $(shell [ $(JOBS) -lt 8 ] && echo $(JOBS) || echo 8)
STRESS_JOBS ?= $(PYTEST_JOBS)
# Python:torch. The oldest that pyproject.toml allows, and recent ones.
INSTALL_VERSIONS ?= 3.10:2.6.0 3.13:2.16.0
export PATH := $(CURDIR)/.venv/bin:$(PATH)

CUDA_ROOT = $(shell dirname $$(dirname $$(command -v nvcc || echo .)))
CXX_SOURCES := $(shell find examples include src tests/cpp -name '*.[ch]' -o -name '*.hpp' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test library wheel test-install lint lint-python lint-cpp lint-cuda format sanitized fuzz stress \
  no-slow-kernels test-sass test-cpp test-python test-sanitized test-emulated

demo: library
	.venv/bin/spanattn demo

test: lint test-sass test-cpp test-python test-sanitized test-emulated

.venv/ready: requirements-dev.txt tests/python/compat/requirements-no-deps.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt
	.venv/bin/pip install --quiet --no-deps -r tests/python/compat/requirements-no-deps.txt
	@# Installs the Python files in place; `library` builds what they load.
	.venv/bin/pip install --quiet --no-deps --editable . --config-settings wheel.cmake=false
	touch $@

$(CURDIR)/.venv/clang/bin/clang++: | .venv/ready
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/clang --channel conda-forge \
	  clangxx=20 compiler-rt llvm-openmp llvm-tools gtest gmock

library: .venv/ready
	.venv/bin/cmake -S . -B build -G Ninja --log-level=WARNING $(CMAKE_ARGS)
	.venv/bin/cmake --build build --parallel $(JOBS) --target spanattn
	.venv/bin/cmake --install build --component python --prefix python

# CMake would otherwise remember a partial build's settings.
wheel: CMAKE_ARGS += -DSPANATTN_CUDA=ON -DSPANATTN_KERNEL_FILTER=

# Packs the library that is in the package already, which git ignores.
wheel: library
	rm -f dist/*.whl
	.venv/bin/pip wheel --quiet --no-deps --wheel-dir dist . --config-settings wheel.cmake=false \
	  --config-settings wheel.platlib=true --config-settings sdist.include=python/spanattn/libspanattn.so
	tests/install/check-wheel.sh dist/*.whl

test-install: wheel
	tests/install/check-installs.sh dist/*.whl $(INSTALL_VERSIONS)

# Without SPANATTN_TESTS, cmake/check-ptxas.sh only warns of a spill or a serialised wgmma, and leaves its report.
test-sass test-cpp test-python stress: no-slow-kernels
no-slow-kernels: library
	@! find build/CMakeFiles -name '*.slow' -printf 'error: a kernel spills or has a C75xx note: see %p\n' | grep .

test-cpp lint: CMAKE_ARGS += -DSPANATTN_TESTS=ON

lint: library
	$(MAKE) --jobs=$(JOBS) --output-sync lint-python lint-cpp lint-cuda

lint-python: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

# This and lint-cuda read what `lint` has left in build/.
lint-cpp:
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/run-clang-tidy.py -quiet -j $(JOBS) -p build '$(CURDIR)/(src|tests)/.*\.cpp$$'

# clang cannot read nvcc's flags, nor see that inline assembly writes to its operands.
lint-cuda:
	if command -v nvcc; then .venv/bin/clang-tidy --quiet --config-file=.clang-tidy --checks=-misc-const-correctness \
	  src/cuda/*.cu build/generated/*_SPANATTN_BFLOAT16.cu -- -x cuda --cuda-host-only -Wno-unknown-cuda-version \
	  --cuda-path=$(CUDA_ROOT) -isystem $(CUDA_ROOT)/include/cccl -std=c++20 -Iinclude -Isrc; fi

format: .venv/ready
	.venv/bin/clang-format -i $(CXX_SOURCES)
	.venv/bin/ruff format

.venv/sass/bin/cuobjdump: | .venv/ready
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/sass --channel conda-forge cuda-cuobjdump=13 cuda-nvdisasm=13

test-sass: library .venv/sass/bin/cuobjdump
	if command -v nvcc; then PATH=$(CURDIR)/.venv/sass/bin:$$PATH tests/cpp/check-sass.sh python/spanattn/libspanattn.so $(JOBS); fi

test-cpp: library
	.venv/bin/cmake --build build --parallel $(JOBS)
	.venv/bin/ctest --test-dir build --output-on-failure --parallel $(JOBS)

# The tests ask for more threads than there may be cores.
test-python test-emulated test-sanitized fuzz: export OMP_WAIT_POLICY := passive
# A file's tests share their groups of processes.
PYTEST := OMP_NUM_THREADS=2 .venv/bin/pytest -q -n $(PYTEST_JOBS) --dist loadfile

test-python: library
	$(PYTEST)

stress: library
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -m 'stress and not alone' -n $(STRESS_JOBS) $(PYTEST_ARGS)
	.venv/bin/pytest -q -m alone $(PYTEST_ARGS)

# Two builds in which any processor with AVX2 runs every level.
EMULATING := -G Ninja --log-level=ERROR -DSPANATTN_CUDA=OFF -DSPANATTN_EMULATE_AVX512=ON

sanitized: .venv/ready $(CLANG_PREFIX)/bin/clang++
	.venv/bin/cmake -S . -B build/sanitized $(EMULATING) -DSPANATTN_TESTS=ON -DSPANATTN_SANITIZE=ON \
	  -DCMAKE_CXX_COMPILER=$(CLANG_PREFIX)/bin/clang++ -DCMAKE_PREFIX_PATH=$(CLANG_PREFIX)
	.venv/bin/cmake --build build/sanitized --parallel $(JOBS)

# clang's OpenMP runtime leaks when it reads an Intel processor's topology.
test-sanitized fuzz: export KMP_TOPOLOGY_METHOD := flat

test-sanitized: sanitized
	.venv/bin/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS)

fuzz: sanitized
	mkdir -p build/corpus
	build/sanitized/tests/cpp/spanattn_fuzzer build/corpus -artifact_prefix=build/ -max_len=600 -len_control=0 \
	  -max_total_time=$(FUZZ_SECONDS) -timeout=60 -print_funcs=0

# At `amx`, the tests of ragged shapes, NaN and rounding.
AMX_TESTS := test_lengths or test_head_sizes or test_padded or nan or huge or every_half or every_option

# -O1 builds in a fraction of the time.
test-emulated: .venv/ready
	.venv/bin/cmake -S . -B build/emulated $(EMULATING) -DCMAKE_CXX_FLAGS_RELEASE=-O1
	.venv/bin/cmake --build build/emulated --parallel $(JOBS)
	SPANATTN_TEST_BUILD=build/emulated $(PYTEST) -k 'avx512 or (amx and ($(AMX_TESTS)))'

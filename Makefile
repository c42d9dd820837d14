# Every target sets up what it needs, in .venv and build/. Any of them can run at once, under `make --jobs`.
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
# conda-forge's packages. The other targets cover g++ 12 and clang 20.
COMPILERS ?= gxx=13 gxx=14 gxx=15 gxx=16 clangxx=23
# Set it to nothing to build without the cache.
CCACHE ?= $(shell command -v ccache)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# uv leaves bytecode to the first import. Where Python may not keep it, every process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

export CMAKE_CXX_COMPILER_LAUNCHER := $(CCACHE)
export CMAKE_CUDA_COMPILER_LAUNCHER := $(CCACHE)
# Clones in other folders share the cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CCACHE_COMPILERCHECK := content
# Compares the headers themselves. nvcc's preprocessed text shows the code of only one architecture.
export CCACHE_DEPEND := 1

CXX_SOURCES := $(shell find examples include src tests/cpp -name '*.[ch]' -o -name '*.hpp' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_64=64)
INSTALL := .venv/bin/uv pip install --quiet --python .venv/bin/python
# One at a time, since they share a cache of packages.
CONDA_CREATE := mkdir -p .venv && flock .venv micromamba create --quiet --yes --channel conda-forge --prefix

.PHONY: demo test configure library wheel test-install lint lint-python lint-cpp format sanitized emulated fuzz stress \
  no-slow-kernels test-sass test-cpp test-python test-sanitized test-sanitized-sweeps test-emulated \
  test-transformers-4 test-compilers

demo: library
	.venv/bin/spanattn demo

test: lint test-python test-transformers-4 test-sass test-cpp test-sanitized test-emulated

# .venv grows in three steps: what builds the library, what runs it, and what tests it.
.venv/builds:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	$(INSTALL) cmake ninja
	touch $@

# Installs the Python files in place; `library` builds what they load.
.venv/runs: .venv/builds pyproject.toml
	$(INSTALL) --constraint requirements-dev.txt --editable . --config-settings-package spanattn:wheel.cmake=false
	touch $@

.venv/ready: .venv/runs requirements-dev.txt tests/python/compat/requirements-no-deps.txt
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps --requirement tests/python/compat/requirements-no-deps.txt
	touch $@

# Put first on the path, it hides the transformers of .venv.
.venv/transformers-4/ready: .venv/builds
	$(INSTALL) --target $(@D) --no-deps 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers==0.22.*'
	$(INSTALL) --target $(@D) requests
	touch $@

$(CURDIR)/.venv/clang/bin/clang++:
	$(CONDA_CREATE) $(CURDIR)/.venv/clang clangxx=20 compiler-rt llvm-openmp llvm-tools gtest gmock

.venv/sass/bin/cuobjdump:
	$(CONDA_CREATE) $(CURDIR)/.venv/sass cuda-cuobjdump=13 cuda-nvdisasm=13

.venv/manylinux/ready:
	$(CONDA_CREATE) $(CURDIR)/.venv/manylinux gxx_impl_$(CONDA_PLATFORM)=12 sysroot_$(CONDA_PLATFORM)=2.28
	touch $@

configure: .venv/builds
	.venv/bin/cmake -S . -B build -G Ninja --log-level=WARNING \
	  $(if $(filter test test-cpp lint lint-cpp,$(MAKECMDGOALS)),-DSPANATTN_TESTS=ON) $(CMAKE_ARGS)

library: configure .venv/runs
	.venv/bin/cmake --build build --parallel $(JOBS) --target spanattn
	.venv/bin/cmake --install build --component python --prefix python

# A build of its own, for old systems. CMake would remember a partial build's filter.
wheel: .venv/builds .venv/manylinux/ready
	rm -f dist/*.whl
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CMAKE_ARGS="-DSPANATTN_CUDA=ON -DSPANATTN_KERNEL_FILTER= $(CMAKE_ARGS)" \
	  .venv/bin/uv build --wheel --python .venv/bin/python --config-setting build-dir=build/wheel \
	  --config-setting cmake.toolchain-file=$(CURDIR)/cmake/Manylinux.cmake
	.venv/bin/uvx --quiet --python .venv/bin/python wheel tags --remove --platform-tag manylinux_2_28_$(MACHINE) dist/*.whl
	tests/install/check-wheel.sh dist/*.whl

test-install: wheel
	tests/install/check-installs.sh dist/*.whl $(INSTALL_VERSIONS)

test-compilers: .venv/builds
	tests/install/check-compilers.sh $(JOBS) $(COMPILERS)

# Without SPANATTN_TESTS, cmake/check-ptxas.sh only warns of a spill or a serialised wgmma, and leaves its report.
test-sass test-cpp test-python stress: no-slow-kernels
no-slow-kernels: library
	@! find build/CMakeFiles -name '*.slow' -printf 'error: a kernel spills or has a C75xx note: see %p\n' | grep .

lint: lint-python lint-cpp

lint-python: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

lint-cpp: configure .venv/ready
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/python tests/lint/tidy.py build --jobs $(JOBS)

format: .venv/ready
	.venv/bin/clang-format -i $(CXX_SOURCES)
	.venv/bin/ruff format

test-sass: library .venv/sass/bin/cuobjdump
	if command -v nvcc; then PATH=$(CURDIR)/.venv/sass/bin:$$PATH tests/cpp/check-sass.sh python/spanattn/libspanattn.so $(JOBS); fi

test-cpp: library
	.venv/bin/cmake --build build --parallel $(JOBS)
	.venv/bin/ctest --test-dir build --output-on-failure --parallel $(JOBS)

# The tests ask for more threads than there may be cores.
test-python test-transformers-4 test-emulated test-sanitized test-compilers fuzz: export OMP_WAIT_POLICY := passive
# A file's tests share their groups of processes.
PYTEST := OMP_NUM_THREADS=2 .venv/bin/pytest -q -n $(PYTEST_JOBS) --dist loadfile

test-python: library .venv/ready
	$(PYTEST)

# The newer huggingface_hub names a plug-in that the older one lacks.
test-transformers-4: library .venv/ready .venv/transformers-4/ready
	PYTHONPATH=.venv/transformers-4 OMP_NUM_THREADS=1 .venv/bin/pytest -q -p no:huggingface_hub -m 'not transformers_5' \
	  -k 'not portable and not pretrained' tests/python/compat/test_transformers*.py

stress: library .venv/ready test-sanitized-sweeps
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -m 'stress and not alone' -n $(STRESS_JOBS) $(PYTEST_ARGS)
	.venv/bin/pytest -q -m alone $(PYTEST_ARGS)

# Two builds in which any processor with AVX2 runs every level. Joined, their sources compile in a third of the time.
EMULATING := -G Ninja --log-level=ERROR -DSPANATTN_CUDA=OFF -DSPANATTN_EMULATE_AVX512=ON \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0

sanitized: .venv/builds $(CLANG_PREFIX)/bin/clang++
	.venv/bin/cmake -S . -B build/sanitized $(EMULATING) -DSPANATTN_TESTS=ON -DSPANATTN_SANITIZE=ON \
	  -DCMAKE_CXX_COMPILER=$(CLANG_PREFIX)/bin/clang++ -DCMAKE_PREFIX_PATH=$(CLANG_PREFIX)
	.venv/bin/cmake --build build/sanitized --parallel $(JOBS)

# clang's OpenMP runtime leaks when it reads an Intel processor's topology.
test-sanitized test-sanitized-sweeps fuzz: export KMP_TOPOLOGY_METHOD := flat

# These are ten times as slow under the sanitizers, where `stress` runs them. `test-cpp` runs them too.
PLANNER_SWEEPS := ^Planner.(UnionsOf|Combinations|LongRowsOfManySpans)

test-sanitized: sanitized
	.venv/bin/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS) --exclude-regex '$(PLANNER_SWEEPS)'

test-sanitized-sweeps: sanitized
	.venv/bin/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS) --tests-regex '$(PLANNER_SWEEPS)'

fuzz: sanitized
	mkdir -p build/corpus
	build/sanitized/tests/cpp/spanattn_fuzzer build/corpus -artifact_prefix=build/ -max_len=600 -len_control=0 \
	  -max_total_time=$(FUZZ_SECONDS) -timeout=60 -print_funcs=0

# -O1 builds in a fraction of the time.
emulated: .venv/builds
	.venv/bin/cmake -S . -B build/emulated $(EMULATING) -DCMAKE_CXX_FLAGS_RELEASE=-O1
	.venv/bin/cmake --build build/emulated --parallel $(JOBS)

# Where the processor has AVX-512, `test-python` runs the real level. This name also matches `avx512_bf16`.
EMULATED_LEVELS = $(if $(shell grep -w -m1 avx512vl /proc/cpuinfo),avx512_bf16,avx512)
# At `amx`, the tests of ragged shapes, NaN and rounding.
AMX_TESTS := test_lengths or test_head_sizes or test_padded or nan or huge or every_half or every_option
# Collecting the others would import transformers and diffusers for nothing.
LEVEL_TESTS = $(shell grep -rl --include='test_*.py' each_cpu_level tests/python)

test-emulated: emulated .venv/ready
	SPANATTN_TEST_BUILD=build/emulated $(PYTEST) -k '$(EMULATED_LEVELS) or (amx and ($(AMX_TESTS)))' $(LEVEL_TESTS)

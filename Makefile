# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
JOBS ?= $(shell nproc)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

CUDA_ROOT = $(shell dirname $$(dirname $$(command -v nvcc || echo .)))
CXX_SOURCES := $(shell find include src tests/cpp -name '*.h' -o -name '*.hpp' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test library lint format test-cpp test-python

demo: library
	.venv/bin/spanattn demo

test: lint test-cpp test-python

.venv/ready: requirements-dev.txt tests/python/compat/requirements-no-deps.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt
	.venv/bin/pip install --quiet --no-deps -r tests/python/compat/requirements-no-deps.txt
	@# Installs the Python files in place; `library` builds what they load.
	.venv/bin/pip install --quiet --no-deps --editable . --config-settings wheel.cmake=false
	touch $@

library: .venv/ready
	.venv/bin/cmake -S . -B build -G Ninja --log-level=WARNING $(CMAKE_ARGS)
	.venv/bin/cmake --build build --parallel $(JOBS) --target spanattn
	.venv/bin/cmake --install build --component python --prefix python

test-cpp lint: CMAKE_ARGS += -DSPANATTN_TESTS=ON

lint: library
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/run-clang-tidy.py -quiet -j $(JOBS) -p build '$(CURDIR)/(src|tests)/.*\.cpp$$'
	@# clang cannot read nvcc's flags, nor see that inline assembly writes to its operands.
	if command -v nvcc; then .venv/bin/clang-tidy --quiet --config-file=.clang-tidy --checks=-misc-const-correctness \
	  src/cuda/*.cu build/generated/*128_SPANATTN_BFLOAT16.cu -- -x cuda --cuda-host-only -Wno-unknown-cuda-version \
	  --cuda-path=$(CUDA_ROOT) -isystem $(CUDA_ROOT)/include/cccl -std=c++20 -Iinclude -Isrc; fi

format: .venv/ready
	.venv/bin/clang-format -i $(CXX_SOURCES)
	.venv/bin/ruff format

test-cpp: library
	.venv/bin/cmake --build build --parallel $(JOBS)
	.venv/bin/ctest --test-dir build --output-on-failure --parallel $(JOBS)

test-python: library
	.venv/bin/pytest -q

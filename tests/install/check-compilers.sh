#!/usr/bin/env bash
# Builds the library without CUDA with each of conda-forge's compilers that is named, and runs the C++ tests.
#
#   check-compilers.sh JOBS gxx=15 clangxx=23 ...
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/../..")
jobs=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for package in "${@:2}"; do
  echo "== $package"
  prefix=$scratch/${package/=/-}
  case $package in
    clangxx*) compiler=clang++ packages=("$package" llvm-openmp) ;;
    *) compiler=g++ packages=("$package") ;;
  esac
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${packages[@]}" gtest gmock
  # In the environment, so that the tests build the examples with it too.
  export CXX=$prefix/bin/$compiler
  cmake -S "$checkout" -B "$prefix/build" -G Ninja --log-level=ERROR -DSPANATTN_CUDA=OFF -DSPANATTN_TESTS=ON \
    -DCMAKE_PREFIX_PATH="$prefix"
  cmake --build "$prefix/build" --parallel "$jobs"
  ctest --test-dir "$prefix/build" --output-on-failure --parallel "$jobs"
done
echo "Every compiler works."

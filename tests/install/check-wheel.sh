#!/usr/bin/env bash
# Fails unless the one wheel given is small, and tied to no version of Python, of torch or of the CUDA driver.
set -euo pipefail

fail() { echo "check-wheel.sh: $*" >&2; exit 1; }

[[ $# == 1 ]] || fail "there must be one wheel, not: $*"
wheel=$1
[[ $wheel == *-py3-none-linux_$(uname -m).whl ]] || fail "$wheel is not tagged py3-none for this platform"
bytes=$(stat --format=%s "$wheel")
((bytes <= 30 << 20)) || fail "$wheel has $bytes bytes, over 30 MiB"

unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
python3 -m zipfile --extract "$wheel" "$unpacked"
library=$unpacked/spanattn/libspanattn.so
[[ $(find "$unpacked" -name '*.so*') == "$library" ]] || fail "libspanattn.so must be the wheel's only library"

dynamic=$(readelf --dynamic "$library")
! grep -E 'RPATH|RUNPATH' <<<"$dynamic" || fail "the library names a folder of the machine that built it"
needed=$(sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' <<<"$dynamic")
! grep -Ev '^(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|gomp|omp)\.so|ld-linux)' <<<"$needed" ||
  fail "the library needs more than the runtimes of C, C++ and OpenMP"
echo "$wheel: $((bytes >> 10)) KiB, needs ${needed//$'\n'/ }"

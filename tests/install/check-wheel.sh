#!/usr/bin/env bash
# Fails unless the one wheel given is small, loads on any manylinux_2_28 system, and is tied to no version of Python, of
# torch or of the CUDA driver.
set -euo pipefail

fail() { echo "check-wheel.sh: $*" >&2; exit 1; }

[[ $# == 1 ]] || fail "there must be one wheel, not: $*"
wheel=$1
[[ $wheel == *-py3-none-manylinux_2_28_$(uname -m).whl ]] || fail "$wheel is not tagged py3-none-manylinux_2_28"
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
! grep -Ev '^(lib(c|m|dl|rt|pthread|gcc_s|gomp)\.so|ld-linux)' <<<"$needed" ||
  fail "the library needs more than the runtimes of C and OpenMP"
grep -qx libgomp.so.1 <<<"$needed" || fail "the library must share torch's libgomp"

# The last of each that a system with glibc 2.28 and GCC 8 has. Any other family, such as GLIBCXX, is refused.
declare -A newest=([GLIBC]=2.28 [GCC]=7.0.0 [GOMP]=4.5 [OMP]=4.5)
versions=$(readelf --version-info "$library" | sed -n '/^Version needs/,$ s/.*Name: \([^ ]*\).*/\1/p' | sort --unique)
[[ $versions == *GLIBC_* ]] || fail "readelf shows no version of glibc"
for version in $versions; do
  limit=${newest[${version%%_*}]-}
  [[ $limit ]] && printf '%s\n' "${version#*_}" "$limit" | sort --version-sort --check=quiet ||
    fail "the library needs $version, which manylinux_2_28 does not promise"
done

# A symbol without a version could come from any library. One of ours could replace part of torch's libstdc++.
! nm --dynamic --undefined-only "$library" | grep -v '@\| w ' || fail "the library needs symbols that have no version"
! nm --dynamic --defined-only "$library" | grep -v ' spanattn_' || fail "the library exports more than its C ABI"
echo "$wheel: $((bytes >> 10)) KiB, needs ${needed//$'\n'/ }"

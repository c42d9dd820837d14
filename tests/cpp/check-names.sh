#!/usr/bin/env bash
# Fails unless a build installs the library under the names by which programs and the Python package load it.
#
#   check-names.sh CMAKE READELF BUILD
set -euo pipefail

fail() { echo "check-names.sh: $*" >&2; exit 1; }

prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
for component in library python; do
  "$1" --install "$3" --component $component --prefix "$prefix/$component"
done

# Programs that were linked to 0.1.0 ask for the plain name, and later ones for the versioned one.
plain=$(find "$prefix/library" -name libspanattn.so)
[[ $plain -ef $plain.0 ]] || fail "libspanattn.so and libspanattn.so.0 must be one file"
[[ $("$2" --dynamic "$plain") == *SONAME*'[libspanattn.so.0]'* ]] || fail "the SONAME must be libspanattn.so.0"

packaged=$(find "$prefix/python" ! -type d -printf '%y %P\n')
[[ $packaged == 'f spanattn/libspanattn.so' ]] || fail "the package must get one plain file, but gets: $packaged"

#!/bin/sh
# Usage: check-sass.sh LIBRARY
#
# For compute capability 9.0, ptxas 13.0 folds `max(min(x, n), 0) == n` into one VIMNMX.RELU that also writes a
# predicate, and that predicate is true for x below n too. The source cannot show where it will, so this looks.
set -eu
code=$(mktemp)
trap 'rm -f "$code"' EXIT
cuobjdump --dump-sass --gpu-architecture sm_90 "$1" > "$code"
grep -q 'VIMNMX' "$code"
awk '/Function/ { name = $3 } /VIMNMX\.RELU R[0-9]+, P/ { print "miscompiled:", name; found = 1 } END { exit found }' "$code"

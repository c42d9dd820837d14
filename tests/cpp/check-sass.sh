#!/bin/sh
# Usage: check-sass.sh LIBRARY JOBS
#
# For compute capability 9.0, ptxas 13.0 folds `max(min(x, n), 0) == n` into one VIMNMX.RELU that also writes a
# predicate, and that predicate is true for x below n too. The source cannot show where it will, so this looks.
set -eu
library=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
cuobjdump --extract-elf .sm_90 "$library" > /dev/null
printf '%s\n' *.cubin | xargs -n 1 -P "$2" sh -c 'nvdisasm --no-dataflow --print-code "$0" > "$0.sass"'
grep -q 'VIMNMX' ./*.sass
awk '/^\.text\./ { name = $1 } /VIMNMX\.RELU R[0-9]+, P/ { print "miscompiled:", name; found = 1 } END { exit found }' ./*.sass

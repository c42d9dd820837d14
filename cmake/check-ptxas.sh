#!/bin/sh
# Runs a compiler command in the build folder, and looks for a spill, or a C75xx note: a serialised wgmma or an ignored
# setmaxnreg. Either costs a kernel much of its speed, and ptxas calls neither a warning.
#
# It is an error in a build with SPANATTN_TESTS. Elsewhere it is a warning, since it depends on the version of nvcc, and
# the report stays beside the object for the Makefile's tests. That setting is read here, because as an argument it
# would make every kernel compile again when it changes.
#
# This script is the target's launcher, so it runs the one that the environment names. ccache repeats a compile's report.
report=$(${CMAKE_CUDA_COMPILER_LAUNCHER:+"$CMAKE_CUDA_COMPILER_LAUNCHER"} "$@" 2>&1)
status=$?
while [ "$#" -gt 1 ]; do
  [ "$1" = -o ] && object=$2
  shift
done
rm -f -- "$object.slow"
if [ "$status" -eq 0 ] && printf '%s\n' "$report" | grep -Eq 'C75[0-9]{2}|[1-9][0-9]* bytes spill'; then
  if grep -Eiqs '^SPANATTN_TESTS:BOOL=(ON|1|TRUE|YES|Y)$' CMakeCache.txt; then
    printf '%s\nerror: a kernel spills registers or has a C75xx note (above)\n' "$report" >&2
    rm -f -- "$object" # or make would take it for up to date
    exit 1
  fi
  printf '%s\n' "$report" >"$object.slow"
  printf 'warning: with this nvcc a kernel spills registers or has a C75xx note, so it may run slower. %s\n' \
    "Its results are the same. The kernels are tuned for nvcc 13.0; ptxas's report is in $PWD/$object.slow" >&2
fi
printf '%s' "$report" | grep -Ev '^ptxas info|bytes stack frame' >&2
exit "$status"

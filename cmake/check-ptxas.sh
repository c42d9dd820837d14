#!/bin/sh
# Runs a compiler command, and fails if ptxas reports a spill, or a C75xx note: a serialised wgmma or an ignored
# setmaxnreg. Either costs a kernel much of its speed, and ptxas calls neither a warning.
report=$("$@" 2>&1)
status=$?
if [ "$status" -eq 0 ] && printf '%s\n' "$report" | grep -Eq 'C75[0-9]{2}|[1-9][0-9]* bytes spill'; then
  printf '%s\nerror: a kernel spills registers or has a C75xx note (above)\n' "$report" >&2
  # Or make would take the object for up to date.
  while [ "$#" -gt 1 ]; do
    [ "$1" = -o ] && rm -f -- "$2"
    shift
  done
  exit 1
fi
printf '%s' "$report" | grep -Ev '^ptxas info|bytes stack frame' >&2
exit "$status"

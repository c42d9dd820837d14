#!/bin/sh
# Fails if a level's object file defines code outside its own namespace. The linker keeps one copy of such code for all
# levels, and might choose the one with instructions that the processor lacks.
# Usage: check-level.sh NM LEVEL OBJECT
set -eu
symbols=$("$1" --defined-only "$3")
namespace=3cpu${#2}$2 # mangled, since nm cannot demangle deeply nested lambdas
echo "$symbols" | grep -q "$namespace"
! echo "$symbols" | grep ' [TW] ' | grep -v "$namespace"

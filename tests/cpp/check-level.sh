#!/bin/sh
# Fails if a level's object file defines code outside its own namespace. The linker keeps one copy of such code for all
# levels, and might choose the one with instructions that the processor lacks.
# Usage: check-level.sh NM LEVEL OBJECT
set -eu
symbols=$("$1" --demangle --defined-only "$3")
echo "$symbols" | grep -q "cpu::$2::"
! echo "$symbols" | grep ' [TW] ' | grep -v "cpu::$2::"

#!/usr/bin/env bash
# Installs spanattn in each way that a user would, in fresh environments outside the checkout, and runs the demo.
#
#   check-installs.sh WHEEL PYTHON:TORCH ...
#
# The wheel runs with every pair of versions, the sdist with the first and the git repository's HEAD with the last.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/../..")
wheel=$(realpath "$1")
pairs=("${@:2}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

for pair in "${pairs[@]}"; do
  micromamba create --quiet --yes --prefix "$scratch/${pair/:/-}" --channel conda-forge "python=${pair%:*}" pip
done
# uv links torch's gigabytes from its cache, where pip would unpack them for each environment.
"${pairs[-1]/:/-}/bin/python" -m venv tools
tools/bin/pip install --quiet build uv

# Takes a pair of versions, and what pip is to install.
install_and_run() {
  echo "== Python ${1%:*}, torch ${1#*:}: $2"
  "${1/:/-}/bin/python" -m venv --clear environment
  tools/bin/uv pip install --quiet --python environment/bin/python "torch==${1#*:}"
  environment/bin/pip install --quiet --no-cache-dir "$2"
  environment/bin/spanattn info | tee info.txt
  grep --quiet "torch  *${1#*:}" info.txt
  environment/bin/spanattn demo "${@:3}"
}

for pair in "${pairs[@]}"; do
  install_and_run "$pair" "$wheel"
done

# As on a machine without nvcc, which CMake would find even off the PATH.
tools/bin/python -m build --quiet --sdist --outdir sdist "$checkout"
CMAKE_ARGS="${CMAKE_ARGS-} -DCMAKE_CUDA_COMPILER=NOTFOUND" install_and_run "${pairs[0]}" sdist/*.tar.gz --device cpu
grep --quiet "built without CUDA" info.txt

install_and_run "${pairs[-1]}" "git+file://$checkout"
echo "Every install works."

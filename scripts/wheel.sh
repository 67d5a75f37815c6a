#!/usr/bin/env bash
# wheel.sh [PYTHON]: builds the Python package into build/wheels, for every generation of card.

source "$(dirname "$0")/common.sh"

python=${1:-.deps/python/bin/python}
[ $# = 1 ] || bash scripts/setup.sh python
work=$(mktemp -d)
trap 'rm -rf "$work" .build-wheel' EXIT
# This folder is as deep as `build`, so ccache finds what was compiled there.
rm -rf .build-wheel
CMAKE_ARGS="-DPD_ALL_CARDS=ON ${CMAKE_FLAGS:-}" CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-} PYTHONPATH= \
  "$python" -m pip wheel . --no-deps --wheel-dir "$work" --config-settings build-dir=.build-wheel
mkdir -p build/wheels
for wheel in "$work"/*.whl; do
  mv "$wheel" build/wheels/
  say "Made build/wheels/${wheel##*/}"
done

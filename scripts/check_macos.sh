#!/usr/bin/env bash
# check_macos.sh [PATTERN]: compiles every C++ source for macOS 14 on Apple silicon and links the
# product, in build/macos. With a pattern, it only compiles the paths that match.

source "$(dirname "$0")/common.sh"

bash scripts/setup.sh cross
bash scripts/build.sh release
.deps/cross/bin/python scripts/check_macos.py build "$@"

#!/usr/bin/env bash
# check_macos.sh [PATTERN]: checks that every C++ source of the build, or those whose path matches,
# would compile for macOS 14 on Apple silicon. It makes no objects and links nothing.

source "$(dirname "$0")/common.sh"

bash scripts/setup.sh cross
bash scripts/build.sh release
.deps/cross/bin/python scripts/check_macos.py build/compile_commands.json "$@"

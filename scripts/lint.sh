#!/usr/bin/env bash
# lint.sh [BASE]  runs every check; with a commit, clang-tidy skips what has not changed since it
# lint.sh --fix   formats the C++, CUDA and Python files in place

source "$(dirname "$0")/common.sh"

bash scripts/setup.sh lint
tools=.deps/lint/bin

# find_in FOLDERS TEST...: the matching files of those folders that exist, each ended by NUL.
find_in() {
  local folder
  for folder in $1; do
    if [ -d "$folder" ]; then find "$folder" -type f \( "${@:2}" \) -print0; fi
  done
}

clang_format() {
  find_in "bench examples include src tests" -name '*.c' -o -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
    -o -name '*.mm' | xargs -0 "$tools/clang-format" "$@"
}

mypy() { find_in "bench python scripts" -name '*.py' | xargs -0 "$tools/mypy"; }

clang_tidy() {
  if [ "$(uname -s)" = Darwin ]; then export SDKROOT=${SDKROOT:-$(xcrun --show-sdk-path)}; fi
  bash scripts/build.sh release && "$tools/python" scripts/tidy.py ${1:+--since "$1"}
}

if [ "${1:-}" = --fix ]; then
  clang_format -i
  "$tools/ruff" check --quiet --select I --fix .
  "$tools/ruff" format .
  exit
fi

# Every check runs, so that one pass shows all there is to mend.
failed=
bash scripts/setup.sh --check build lint oracles || failed+=" locks"
clang_format --dry-run --Werror || failed+=" clang-format"
"$tools/ruff" format --check . || failed+=" ruff-format"
"$tools/ruff" check . || failed+=" ruff"
mypy || failed+=" mypy"
clang_tidy "${1:-}" || failed+=" clang-tidy"
[ -z "$failed" ] || die "these checks failed:$failed; 'make format' mends the formatting"

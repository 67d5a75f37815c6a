# Sourced by the other scripts, which then run in the checkout's root. All keep to bash 3.2.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$(pwd -P)

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

# holds FILE TEXT: whether the file exists with just that text.
holds() { [ -f "$1" ] && [ "$(cat "$1")" = "$2" ]; }

#!/usr/bin/env bash
# check_wheel.sh [WHEEL]: installs the wheel, built first unless given, in a clean virtual environment
# outside the checkout, and runs tests/python there.

source "$(dirname "$0")/common.sh"

bash scripts/setup.sh python
[ $# = 1 ] || bash scripts/wheel.sh
wheel=${1:-$(ls -t "$root"/build/wheels/*.whl | head -n 1)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
.deps/python/bin/python -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet "$wheel" 'pytest>=8,<10' 'pydantic>=2,<3'

if [ "$(uname -s)" = Linux ]; then
  libraries=$(ldd "$work"/venv/lib/python*/site-packages/pd_engine/{bin/*,lib/*.so})
  ! grep -F -e "$root" -e "not found" <<<"$libraries" || die "the wheel needs more than it holds"
fi
cd "$work"
PATH=$work/venv/bin:$PATH pytest -p no:cacheprovider "$root/tests/python"

#!/usr/bin/env bash
# setup.sh NAME...          brings the environment that env/NAME.txt lists up to date
# setup.sh --lock NAME...   solves each list that has changed, and writes this platform's lock
# setup.sh --check NAME...  fails if a list has changed since this platform's lock was written

source "$(dirname "$0")/common.sh"

case "$(uname -s) $(uname -m)" in
  "Linux x86_64") platform=linux-64 ;;
  "Linux aarch64" | "Linux arm64") platform=linux-aarch64 ;;
  "Darwin arm64") platform=osx-arm64 ;;
  "Darwin x86_64") platform=osx-64 ;;
  *) die "$(uname -sm) is not supported; use Linux or macOS, on x86-64 or arm64" ;;
esac

# Packages write their folder's path, unquoted, into scripts and pkg-config files.
case "$root" in
  *[[:space:]\'\"\\\$\`\;:,\#\&\|\(\)\[\]\<\>\*\?]*)
    die "the compiler cannot be installed under '$root'; move the checkout to a path without" \
      "spaces or shell punctuation"
    ;;
esac

if [[ $platform == osx-* ]] && ! xcode-select -p >/dev/null 2>&1; then
  die "Apple's compiler is missing; run 'xcode-select --install', then make again"
fi

# The package specifications in a list or a lock that apply to this platform.
specs() {
  sed -e "s/^${platform%%-*}: *//" -e '/^[a-z]*: /d' -e '/^#/d' -e '/^$/d' \
    -e "s/{platform}/$platform/" "$1"
}

lock_heading() { echo "# Written by \`make lock\` for the list with checksum $(specs "$list" | cksum)."; }

lock_is_current() { [ -f "$lock" ] && [ "$(head -n 1 "$lock")" = "$(lock_heading)" ]; }

# Lets one set-up at a time change .deps. The link names its holder, so a dead one is noticed.
take_turn() {
  local turn=$root/.deps/setup.turn holder told=
  mkdir -p .deps
  ln -sf $$ "$turn.$$" || die "cannot create links in $root/.deps; move the checkout"
  rm "$turn.$$"
  until ln -s $$ "$turn" 2>/dev/null; do
    if holder=$(readlink "$turn") && kill -0 "$holder" 2>/dev/null; then
      [ -n "$told" ] || say "Waiting for process $holder, which holds .deps/setup.turn"
      told=yes
    elif [ -n "$holder" ] && [ "$(readlink "$turn")" = "$holder" ]; then
      rm -f "$turn"
    fi
    sleep 1
  done
  trap 'rm -f "$root/.deps/setup.turn"' EXIT
}

# create SPECS_FILE PREFIX [OPTION...]
create() {
  local wanted=() spec micromamba
  while read -r spec; do wanted+=("$spec"); done < <(specs "$1")
  micromamba=$(bash scripts/micromamba.sh) || exit
  MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$root/.deps/mamba} MAMBA_REGISTER_ENVS=false \
    "$micromamba" create --yes --quiet --override-channels --channel conda-forge \
    --prefix "${@:2}" "${wanted[@]}" </dev/null >&2
}

install_conda_packages() {
  local source=$list stamp=$prefix/.installed state
  if lock_is_current; then source=$lock; fi
  # An environment does not survive a move, so its path is part of its state.
  state="$prefix $(specs "$source" | cksum)"
  if holds "$stamp" "$state"; then return; fi
  take_turn
  if holds "$stamp" "$state"; then return; fi

  say "Installing the packages of $source in ${prefix#"$root"/}; this takes a few minutes, once"
  # Solving comes first, so that a bad list or a dead network leaves the old environment alone.
  if [ "$source" = "$list" ] || ! create "$lock" "$prefix.trial" --dry-run; then
    if [ -f "$lock" ]; then say "warning: $lock is out of date or cannot be had; using $list"; fi
    source=$list
    create "$list" "$prefix.trial" --dry-run ||
      die "cannot find the packages of $list; check the network, and the message above"
  fi
  rm -f "$stamp"
  rm -rf "$prefix"
  create "$source" "$prefix" || die "the installation failed; check the network and the free" \
    "disk space, then run make again"
  echo "$state" >"$stamp"
}

# MLX's wheel for macOS 26 needs 26.2, which its name does not say.
older_wheels() {
  [ "$platform" = osx-arm64 ] || return 0
  case "$(sw_vers -productVersion)." in 26.[01].*) echo macosx_15_0_arm64 ;; esac
}

run_pip() {
  PYTHONNOUSERSITE=1 PYTHONPATH= "$prefix/bin/python" -m pip "$@" --quiet --no-deps \
    --only-binary :all: --requirement "$prefix/pins.txt" </dev/null >&2 ||
    die "cannot install the PyPI packages of $list; check the network, and the message above"
}

# A list's "pip:" lines are exact pins, with all that they need beyond the conda packages.
install_pip_packages() {
  local stamp=$prefix/.pip-installed pins older source=()
  pins=$(sed -n 's/^pip: *//p' "$list")
  older=$(older_wheels)
  if [ -z "$pins" ] || holds "$stamp" "$pins$older"; then return; fi
  take_turn
  if holds "$stamp" "$pins$older"; then return; fi

  say "Installing the PyPI packages of $list in ${prefix#"$root"/}"
  rm -f "$stamp"
  echo "$pins" >"$prefix/pins.txt"
  if [ -n "$older" ]; then
    run_pip download --platform "$older" --dest "$prefix/wheels"
    source=(--no-index --find-links "$prefix/wheels")
  fi
  run_pip install --force-reinstall --no-user --no-compile --root-user-action ignore \
    ${source[@]+"${source[@]}"}
  rm -rf "$prefix/wheels"
  echo "$pins$older" >"$stamp"
}

install() {
  (install_conda_packages)
  (install_pip_packages)
}

# Prints the lock for what is installed in the prefix given, from its records' names.
print_lock() {
  lock_heading
  (cd "$1/conda-meta" && printf '%s\n' *.json) |
    sed -E 's/-([^-]+)-([^-]+)\.json$/=\1=\2/' | LC_ALL=C sort
}

write_lock() {
  if lock_is_current; then return; fi
  take_turn
  say "Solving $list"
  rm -rf "$prefix.trial"
  create "$list" "$prefix.trial" || die "cannot install the packages of $list"
  print_lock "$prefix.trial" >"$prefix.trial/lock"
  mv "$prefix.trial/lock" "$lock"
  rm -rf "$prefix.trial"
}

check_lock() {
  [ ! -f "$lock" ] || lock_is_current || die "$list has changed since $lock; run 'make lock'"
}

action=install
case "${1:-}" in
  --lock) action=write_lock && shift ;;
  --check) action=check_lock && shift ;;
esac
for name in "$@"; do
  list=env/$name.txt
  lock=env/$name.$platform.lock
  prefix=$root/.deps/${name/#build/env}
  [ -f "$list" ] || die "there is no $list; name one of the lists in env/"
  [[ $name != cuda || $platform == linux-* ]] || die "CUDA needs Linux; build without it"
  ("$action")  # A subshell gives up its turn when it ends.
done

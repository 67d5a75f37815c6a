#!/usr/bin/env bash
# Prints the path of a micromamba, after installing one in .deps/micromamba if there is none.

source "$(dirname "$0")/common.sh"

home=$root/.deps/micromamba
work=$home.partial

from_conda() {
  local conda
  conda=$(command -v mamba || command -v conda) || return
  "$conda" create --yes --quiet --prefix "$work" --override-channels --channel conda-forge micromamba
}

from_python() {
  command -v python3 >/dev/null &&
    python3 -m venv "$work/venv" &&
    "$work/venv/bin/pip" install --quiet --no-cache-dir --only-binary :all: 'py-rattler<0.27' &&
    "$work/venv/bin/python" scripts/install_micromamba.py "$work"
}

# With input closed and these variables set, the installer leaves the user's shell files alone.
from_installer() {
  local script=$work/install.sh address=https://micro.mamba.pm/install.sh
  mkdir -p "$work"
  { curl -fsSL --connect-timeout 20 -o "$script" "$address" ||
    wget -q --timeout 20 --tries 2 -O "$script" "$address"; } &&
    BIN_FOLDER=$work/bin INIT_YES=no CONDA_FORGE_YES=no bash "$script"
}

if command -v micromamba; then exit; fi
if [ ! -x "$home/bin/micromamba" ]; then
  say "Installing micromamba in .deps/micromamba"
  mkdir -p .deps
  : >"$home.log"
  for route in from_conda from_python from_installer; do
    rm -rf "$home" "$work"
    if { "$route" && "$work/bin/micromamba" --version; } </dev/null >>"$home.log" 2>&1; then
      rm -rf "$work/venv" "$work/cache"
      # The program finds its libraries relative to itself, so it can be moved.
      mv "$work" "$home"
      break
    fi
  done
  [ -x "$home/bin/micromamba" ] || die "cannot install micromamba (see .deps/micromamba.log);" \
    "check the network, or put micromamba, curl or a python3 with venv on PATH"
fi
echo "$home/bin/micromamba"

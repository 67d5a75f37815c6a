#!/usr/bin/env bash
# build.sh PRESET [TARGET...]: sets up, configures if need be, and builds the targets.
# $CMAKE_FLAGS holds further options for the configure step.
# $PD_QUICK, if set, skips installing and compiling what this machine does not need for a first answer.

source "$(dirname "$0")/common.sh"

preset=$1
shift
folder=build
[ "$preset" = release ] || folder=build/$preset
cmake=.deps/env/bin/cmake

# Every nvcc that cmake/Cuda.cmake could choose. When the list changes, it has to choose again.
list_toolkits() {
  local nvcc
  for nvcc in "${CUDACXX:-nvcc}" .deps/cuda/bin/nvcc nvcc {/usr/local,/opt}/cuda/bin/nvcc; do
    command -v "$nvcc" || true
  done
}

# The kernels take minutes for each generation of card.
only_for_this_machine() {
  local majors
  majors=$(bash scripts/cards.sh)
  if [ "$majors" = none ]; then echo -DPD_CUDA=OFF; else echo "-DPD_CUDA_MAJORS=$majors"; fi
}

# Whether MLX's makers have a wheel for this system.
mlx_runs_here() {
  local version
  if [ "$(uname -s)" = Darwin ]; then
    version=$(sw_vers -productVersion)
    [ "$(uname -m)" = arm64 ] && [ "${version%%.*}" -ge 14 ]
  else
    version=$(getconf GNU_LIBC_VERSION 2>/dev/null) && [ "$(echo "$version" | cut -d. -f2)" -ge 35 ]
  fi
}

wants_mlx() {
  [ "$preset" = release ] && [[ ${CMAKE_FLAGS:-} != *-DPD_MLX=OFF* ]] &&
    { [ "$(uname -s)" = Darwin ] || [ -z "${PD_QUICK:-}" ]; }
}

bash scripts/setup.sh build
no_mlx=
if wants_mlx; then
  if ! mlx_runs_here; then
    no_mlx="MLX needs macOS 14 on Apple silicon, or Linux with glibc 2.35"
  elif ! bash scripts/setup.sh mlx; then
    no_mlx="MLX could not be installed, for the reason above; the next make tries again"
  fi
fi
# An interrupted `make cuda-toolkit` may have left an nvcc that cannot compile.
if [ -d .deps/cuda ]; then bash scripts/setup.sh cuda; fi

# Installed files keep their old dates, so Ninja cannot see that the environment has changed.
packages=$(cat .deps/env/.installed)
if [ -f "$folder/.packages" ] && ! holds "$folder/.packages" "$packages"; then rm -rf "$folder"; fi

# A quick build leaves a full one as it is.
quick=
if [ -n "${PD_QUICK:-}" ] && ! grep -qs '^full' "$folder/.settings"; then quick=$(only_for_this_machine); fi

settings="${quick:-full} $(cat CMakePresets.json cmake/{Toolchain,Cuda}.cmake | cksum) $(list_toolkits) ${CMAKE_FLAGS:-}"
settings+=" $(cat .deps/mlx/.pip-installed 2>/dev/null || true)"
if [ ! -f "$folder/build.ninja" ] || ! holds "$folder/.settings" "$settings"; then
  mkdir -p "$folder"
  rm -f "$folder/.settings"
  echo "$packages" >"$folder/.packages"
  "$cmake" --preset "$preset" --fresh $quick ${CMAKE_FLAGS:-} >&2
  echo "$settings" >"$folder/.settings"
fi

# With no target, this only brings the configuration up to date.
"$cmake" --build "$folder" ${JOBS:+--parallel "$JOBS"} --target "${@:-build.ninja}" >&2

# Last, so that the build's output does not scroll it away.
if [ -n "$no_mlx" ] && ! grep -q mlx/module/ "$folder/compile_commands.json"; then
  say "note: this build has no mlx device: $no_mlx. CMAKE_FLAGS=-DPD_MLX=OFF hides this note."
fi
if grep -qx 'PD_CUDA:BOOL=ON' "$folder/CMakeCache.txt" &&
  ! grep -q '\.cu"' "$folder/compile_commands.json" && [ "$(bash scripts/cards.sh)" != none ]; then
  cat >&2 <<'NOTICE'

*******************************************************************************
WARNING: this machine has an NVIDIA card but no working CUDA toolkit, so this
build cannot use the card. To install one inside the checkout (1.4 GB):

    make cuda-toolkit

Then run make again. If you have a toolkit, set CUDACXX to its nvcc.
*******************************************************************************

NOTICE
fi

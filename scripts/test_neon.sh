#!/usr/bin/env bash
# Cross-compiles the cpu back end for arm64 Linux, and runs its kernel tests under qemu.

source "$(dirname "$0")/common.sh"

compiler=aarch64-linux-gnu-g++
gtest=/usr/src/googletest/googletest
out=build/neon

missing=
command -v "$compiler" >/dev/null || missing+=" g++-aarch64-linux-gnu"
command -v qemu-aarch64 >/dev/null || missing+=" qemu-user"
[ -d "$gtest" ] || missing+=" googletest"
[ -z "$missing" ] || die "tools are missing; on Debian or Ubuntu, run: apt-get install$missing"
bash scripts/setup.sh build

# Of the host's environment only headers are used, and only after the target's own. The baseline
# has no dot product, as on arm64 Linux, so that the kernels have to find it as they run.
flags=(-std=c++20 -march=armv8-a+crypto -DHWY_COMPILE_ONLY_STATIC -DFMT_HEADER_ONLY
  -Isrc -Iinclude -Itests -isystem "$gtest/include" -isystem "$gtest" -idirafter .deps/env/include
  -ffunction-sections -Wno-psabi)
export CCACHE_BASEDIR=$root

# compile OPTION SOURCE...: puts each object in $out, under its source's path.
compile() {
  local source
  for source in "${@:2}"; do mkdir -p "$out/${source%/*}"; done
  printf '%s\n' "${@:2}" | xargs -P "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" -I{} \
    .deps/env/bin/ccache "$compiler" "${flags[@]}" "$1" -c {} -o "$out/{}.o"
  for source in "${@:2}"; do objects+=("$out/$source.o"); done
}

objects=()
compile -O2 src/backends/cpu/*.cpp src/base/numbers.cpp src/model/{matrix,quantised}.cpp
compile -O0 src/base/{buffer,fault_guard,mapped_file,proc_files,system,thread_pool}.cpp src/model/{rope,spec}.cpp \
  src/device/retention.cpp tests/backends/cpu/*.cpp \
  tests/support/quantised_models.cpp "$gtest/src/gtest-all.cc" "$gtest/src/gtest_main.cc"
# The runner is compiled but not called, so the linker drops it, and with it its need of the rest.
"$compiler" -Wl,--gc-sections -pthread "${objects[@]}" -o "$out/cpu_kernels_test"

run() { qemu-aarch64 -cpu "${cpu:-max}" -L /usr/aarch64-linux-gnu "$out/cpu_kernels_test" "$@"; }
[[ $(run --gtest_list_tests) == */neon_i8mm*/neon_dotprod*/neon\ * ]] ||
  die "the build lacks NEON kernels"
[[ $(cpu=neoverse-n1 run --gtest_list_tests) != */neon_i8mm* ]] ||
  die "i8mm was chosen on a processor that lacks it"
run

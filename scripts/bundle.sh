#!/usr/bin/env bash
# Makes build/gpu-bundle.tar.xz, which holds all that scripts/gpu_checks.sh needs of ours, for a
# Linux GPU machine that has no network.

source "$(dirname "$0")/common.sh"

bash scripts/build.sh release pd-engine draft_steps gpu_read_ceiling tests
bash scripts/setup.sh oracles
bundle=build/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle/lib"

# A test program goes along if it is named after a device of that machine, or has a test of cuda.
programs=(build/bin/{pd-engine,draft_steps,gpu_read_ceiling})
for program in build/tests/bin/*_test; do
  if [[ ${program##*/} == cpu* || $("$program" --gtest_list_tests) == *[Cc]uda* ]]; then
    programs+=("$program")
  fi
done

# Everything has the place that it has in the checkout. Tests find their helpers beside themselves.
# MLX is too large, so its devices are skipped there.
git ls-files -z --cached --others --exclude-standard bench scripts tests |
  xargs -0 cp --parents --target-directory "$bundle"
cp --parents "${programs[@]}" build/tests/bin/{*.so,pd-*} "$bundle"
cp -r .deps/oracles/lib/python3.??/site-packages/gguf "$bundle/tests/oracles"
ldd "${programs[@]}" | awk -v env="$root/.deps/env" 'index($3, env) == 1 { print $3 }' | sort -u |
  while read -r library; do cp -L "$library" "$bundle/lib/"; done
find "$bundle/build" "$bundle/lib" -type f -exec .deps/env/bin/*-conda-linux-gnu-strip {} +
PYTHONNOUSERSITE=1 PYTHONPATH= .deps/oracles/bin/python tests/oracles/model_slice.py "$bundle/model_slice"

# Each program is started by a script that gives it our libraries, which Python must not get.
for program in "${programs[@]}"; do
  mv "$bundle/$program" "$bundle/$program.elf"
  cat >"$bundle/$program" <<'END'
#!/bin/sh
lib=${0%build/*}lib
LD_LIBRARY_PATH=$lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$0.elf" "$@"
END
  chmod +x "$bundle/$program"
done

# The programs have most of their code in common, which a large dictionary finds.
tar -c -C build gpu-bundle | xz --lzma2=preset=0,dict=128MiB >"$bundle.tar.xz"
mebibytes=$((($(wc -c <"$bundle.tar.xz") >> 20) + 1))
[ "$mebibytes" -le 64 ] || die "$bundle.tar.xz has $mebibytes MiB, and must stay under 64"
say "$bundle.tar.xz has $mebibytes MiB. Unpack it, and run: bash gpu-bundle/scripts/gpu_checks.sh"

#!/usr/bin/env bash
# Makes build/gpu-bundle.tar.gz, which holds all that scripts/gpu_checks.sh needs of ours, for a
# Linux GPU machine that has no network.

source "$(dirname "$0")/common.sh"

bash scripts/build.sh release pd-engine gpu_read_ceiling conformance_test cuda_test cpu_kernels_test
bash scripts/setup.sh oracles
bundle=build/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle/lib"

# Everything has the place that it has in the checkout. The conformance suite finds the stand-in for
# Core ML and its probe beside itself. MLX is too large, so its devices are skipped there.
programs=(build/bin/{pd-engine,gpu_read_ceiling}
  build/tests/bin/{conformance_test,cuda_test,cpu_kernels_test,coreml_stand_in.so,pd-ane-probe})
cp -r --parents "${programs[@]}" bench/*.py bench/shapes scripts/{common,gpu_checks}.sh \
  tests/{families,quantised} tests/oracles/*.py "$bundle"
cp -r .deps/oracles/lib/python3.??/site-packages/gguf "$bundle/tests/oracles"
ldd "${programs[@]}" | awk -v env="$root/.deps/env" 'index($3, env) == 1 { print $3 }' | sort -u |
  while read -r library; do cp -L "$library" "$bundle/lib/"; done
find "$bundle/build" "$bundle/lib" -type f -exec .deps/env/bin/*-conda-linux-gnu-strip {} +
PYTHONNOUSERSITE=1 PYTHONPATH= .deps/oracles/bin/python tests/oracles/model_slice.py "$bundle/model_slice"

# Each program is started by a script that gives it our libraries, which Python must not get.
for program in "${programs[@]:0:5}"; do
  mv "$bundle/$program" "$bundle/$program.elf"
  cat >"$bundle/$program" <<'END'
#!/bin/sh
lib=${0%build/*}lib
LD_LIBRARY_PATH=$lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$0.elf" "$@"
END
  chmod +x "$bundle/$program"
done

tar -czf "$bundle.tar.gz" -C build gpu-bundle
mebibytes=$((($(wc -c <"$bundle.tar.gz") >> 20) + 1))
[ "$mebibytes" -le 64 ] || die "$bundle.tar.gz has $mebibytes MiB, and must stay under 64"
say "$bundle.tar.gz has $mebibytes MiB. Unpack it, and run: bash gpu-bundle/scripts/gpu_checks.sh"

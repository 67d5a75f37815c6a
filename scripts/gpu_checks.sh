#!/usr/bin/env bash
# gpu_checks.sh [CHECK...]: runs the checks named, or all, in an unpacked bundle (see bundle.sh).
#   cuda, cpu            the tests of that device
#   memcheck, racecheck  the kernels and some whole models, under compute-sanitizer
#   transformers         each architecture, full-size random weights, long prompts, and a slice of a real model
#   bench                the table against PyTorch in docs/performance.md; it runs last, and alone

source "$(dirname "$0")/common.sh"

[ $# -gt 0 ] || set -- cuda cpu memcheck racecheck transformers bench
export PD_TESTS_DIR=$root/tests PYTHONUNBUFFERED=1
tests=build/tests/bin
build/bin/pd-engine devices --json | grep -q '"name":"cuda","available":true' ||
  die "cuda is not available, so every test would be skipped; see 'pd-engine devices'"
rm -rf logs
mkdir logs

# start NAME COMMAND...: runs it in the background, into logs/NAME, and reports when it ends.
start() {
  (
    if "${@:2}" >"logs/$1" 2>&1; then
      say "$1 passed after $SECONDS s:" $(grep -E 'PASSED|SKIPPED.*tests?\.|SUMMARY|within| passed' "logs/$1")
    else
      touch logs/failed
      say "$1 FAILED after $SECONDS s; logs/$1 ends:"$'\n'"$(tail -n 12 "logs/$1")"
    fi
  ) &
}

# sharded NAME SHARDS COMMAND...: shares out the tests of a GoogleTest program.
sharded() {
  local shard
  for ((shard = 0; shard < $2; ++shard)); do
    start "$1-$shard" env GTEST_TOTAL_SHARDS="$2" GTEST_SHARD_INDEX=$shard "${@:3}"
  done
}

# tests_of DEVICE FILTER: all in the programs that are named after it, and those of the filter elsewhere.
tests_of() {
  local program name filter
  for program in $tests/*_test; do
    name=${program##*/} filter=$2
    if [[ $name == "$1"* ]]; then filter='*'; fi
    if [[ $("$program" --gtest_list_tests --gtest_filter="$filter") == *$'\n  '* ]]; then
      sharded "$1-$name" 3 "$program" --gtest_filter="$filter"
    fi
  done
}

# oracle FILE: its tests of cuda, unless this machine lacks a module that it imports.
oracle() {
  local name missing
  name=$(basename "$1" .py)
  missing=$("${pytest[@]}" --collect-only "$1" 2>&1 | grep -o -m 1 "No module named .*") || true
  if [ -n "$missing" ]; then
    say "$name SKIPPED: $missing"
  else
    start "$name" env OMP_NUM_THREADS=1 "${pytest[@]}" -n 5 -rP -k cuda "$1"
    wait
  fi
}

sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all --tool)
pytest=(python -m pytest -q -p no:cacheprovider)
kernels=($tests/cuda_test --gtest_filter='CudaKernels.*')
mixed='*MixedInOneModel/cuda'
models="$mixed:*ObeysBiases*/cuda:*LongContext*/cuda:*MixesChunks*/cuda:*LayerByLayer/cuda_to_cuda"
models+=':*WithEachFeature/cuda:*GateAndUpDiffer/cuda:*LayerByLayer/cuda_to_cuda_on_gemma4*'
models+=':*WithEachFeature/cuda_offloading:*MixesChunks*/cuda_and_cuda:*Q8Kv.Drafts*/cuda'
models+=':*BeforeAnyGuess/cuda:*APredictionHead*/cuda'
models+=':*LayerByLayer/cuda_to_cuda_on_qwen3_5:*LayerByLayer/cuda_to_cuda_on_glm4*'
timed=
for check in "$@"; do
  case $check in
    cuda)
      tests_of cuda '*cuda*:*Cuda*'
      ;;
    cpu)
      tests_of cpu '*cpu*-*cuda*'
      ;;
    memcheck)
      sharded memcheck 2 "${sanitizer[@]}" memcheck $tests/conformance_test --gtest_filter="$models"
      sharded memcheck-kernels 1 "${sanitizer[@]}" memcheck $tests/cuda_test --gtest_filter='CudaKernels.*:*LargestMixers*'
      ;;
    racecheck)
      # Few models: in others it reports hazards inside cuBLASLt, and it crashes if told to skip that.
      sharded racecheck 1 "${sanitizer[@]}" racecheck $tests/conformance_test --gtest_filter="$mixed"
      sharded racecheck-kernels 6 "${sanitizer[@]}" racecheck "${kernels[@]}"
      ;;
    transformers)
      for file in $(grep -l cuda tests/oracles/test_*.py); do oracle "$file" & done
      ;;
    bench) timed=yes ;;
    *) die "there is no check '$check'; the top of scripts/gpu_checks.sh lists them" ;;
  esac
done
wait
[ -z "$timed" ] || python bench/gpu_vs_pytorch.py || touch logs/failed
[ ! -e logs/failed ] || die "a check failed; see above, and $root/logs"

#!/usr/bin/env bash
# gpu_checks.sh [TOOL]: runs the conformance suite's CUDA tests from build/bundle. With a
# compute-sanitizer tool, such as memcheck or racecheck, it runs those of cuda and cpu under it.

source "$(dirname "$0")/common.sh"

export PD_TESTS_DIR=$root/tests
build/bundle/pd-engine devices --json | grep -q '"name":"cuda","available":true' ||
  die "cuda is not available, so every test would be skipped; see 'pd-engine devices'"

suite=(build/bundle/conformance_test --gtest_brief=1)
[ $# -gt 0 ] || exec "${suite[@]}" --gtest_filter='*cuda*'
# racecheck reports hazards inside cuBLASLt's own kernels, so it is kept to ours (pd::cuda).
only_ours=
[ "$1" != racecheck ] || only_ours="--kernel-name kns=2pd4cuda"
compute-sanitizer --tool "$1" $only_ours --error-exitcode 1 --target-processes all \
  "${suite[@]}" --gtest_filter='*/cuda:*/cuda_to_cuda:*/cuda_to_cpu:*/cpu_to_cuda'

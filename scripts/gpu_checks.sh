#!/usr/bin/env bash
# Runs the conformance suite's CUDA tests from build/bundle: plainly, then under each
# compute-sanitizer tool that is named, such as memcheck or racecheck.

source "$(dirname "$0")/common.sh"

export PD_TESTS_DIR=$root/tests
build/bundle/pd-engine devices --json | grep -q '"name":"cuda","available":true' ||
  die "cuda is not available, so every test would be skipped; see 'pd-engine devices'"

build/bundle/conformance_test --gtest_brief=1 --gtest_filter='*cuda*'
for tool in "$@"; do
  say "==== $tool"
  compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all \
    build/bundle/conformance_test --gtest_brief=1 \
    --gtest_filter='*/cuda:*/cuda_to_cuda:*/cuda_to_cpu:*/cpu_to_cuda'
done

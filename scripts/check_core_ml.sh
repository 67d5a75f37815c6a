#!/usr/bin/env bash
# check_core_ml.sh [MODEL]: holds `ane` to `reference` in each form of export: with a real model, and
# with random weights for the ops that only other families need.

source "$(dirname "$0")/common.sh"

model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
failed=0
check() {
  say "==== $*"
  build/bin/pd-engine verify --prefill ane --decode cpu "$@" </dev/null || failed=1
}

check "$model" --ane-context 2048
check "$model" --ane-context 256 --macos 14
for family in gemma4_edge lfm2 qwen3_5; do
  check "tests/families/$family" --random-weights --chunk 32
done
for weights in q8 palette8; do
  check tests/families/llama3 --random-weights --chunk 32 --ane-weights "$weights"
done
exit "$failed"

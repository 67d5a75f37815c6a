#!/usr/bin/env bash
# answer.sh MODEL PROMPT [FLAG...]: `pd-engine run` through the first split that works.
# $SPLITS lists them as PREFILL,DECODE. $BESIDE names one more, which then answers too.
# On a Mac the defaults are the GPU alone, and beside it the Neural Engine, which takes long to set up.
# Standard input is not read: `run` would wait for whatever pipe make was started with.

source "$(dirname "$0")/common.sh"

splits=${SPLITS:-cpu:0,cpu:1}
beside=${BESIDE:-}
if [ -z "${SPLITS:-}" ] && [ "$(uname -sm)" = "Darwin arm64" ]; then
  splits="mlx,mlx $splits"
  beside=${BESIDE-ane,mlx}
fi
model=$1 prompt=$2
shift 2
report=$(mktemp)
trap 'rm -f "$report"' EXIT

# answer SPLIT [FLAG...]
answer() {
  build/bin/pd-engine run --prefill "${1%,*}" --decode "${1#*,}" "${@:2}" -- "$model" "$prompt" </dev/null
}

# The same, and its report is kept as well as shown.
timed_answer() { { answer "$@" 2>&1 >&3 | tee "$report" >&2; } 3>&1; }
first_token_ms() { sed -n 's/^decode .* the first after \([0-9.]*\) ms.*/\1/p' "$report"; }

failed=
for split in $splits; do
  if [ -n "$failed" ]; then say "warning: $failed did not work; falling back to $split"; fi
  status=0
  ${beside:+timed_}answer "$split" "$@" || status=$?
  # Wrong usage or Ctrl-C would be no different on another device.
  if [ "$status" = 0 ] || [ "$status" = 2 ] || [ "$status" = 130 ]; then break; fi
  failed=$split
done
if [ "$status" != 0 ] || [ -z "$beside" ]; then exit "$status"; fi

first=$(first_token_ms)
say $'\n'"Now the same with the prompt read on ${beside%,*}:"
# One small capacity is the quickest to compile.
if timed_answer "$beside" --ane-context 384 "$@" && ! grep -q 'not used' "$report"; then
  awk -v a="$first" -v b="$(first_token_ms)" -v one="${split%,*}" -v other="${beside%,*}" 'BEGIN {
    printf "\nThe first token came after %s ms with %s reading, and %s ms with %s: %s was sooner.\n",
      a, one, b, other, (b + 0 < a + 0 ? other : one) }' >&2
else
  say "warning: $beside did not work; 'build/bin/pd-engine doctor' may say why"
fi

#!/usr/bin/env bash
# answer.sh MODEL PROMPT [FLAG...]: `pd-engine run` through the first split that works.
# $SPLITS lists them as PREFILL,DECODE. On a Mac the default starts with the Neural Engine.
# Standard input is not read: `run` would wait for whatever pipe make was started with.

source "$(dirname "$0")/common.sh"

splits=cpu:0,cpu:1
if [ "$(uname -sm)" = "Darwin arm64" ]; then splits="ane,mlx mlx,mlx $splits"; fi

failed=
for split in ${SPLITS:-$splits}; do
  if [ -n "$failed" ]; then say "warning: $failed did not work; falling back to $split"; fi
  status=0
  build/bin/pd-engine run --prefill "${split%,*}" --decode "${split#*,}" "${@:3}" -- "$1" "$2" \
    </dev/null || status=$?
  # Wrong usage or Ctrl-C would be no different on another device.
  if [ "$status" = 0 ] || [ "$status" = 2 ] || [ "$status" = 130 ]; then break; fi
  failed=$split
done
exit "$status"

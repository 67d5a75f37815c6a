#!/usr/bin/env bash
# e2e.sh MODEL: two raw, greedy prompts through the best split here, each checked for its answer.

source "$(dirname "$0")/common.sh"

if [ -z "${SPLITS:-}" ] && build/bin/pd-engine devices | grep -q '^cuda  *available'; then
  export SPLITS="cuda,cpu cpu:0,cpu:1"
elif [ -z "${SPLITS:-}" ] && [ "$(uname -sm)" = "Darwin arm64" ]; then
  export SPLITS="ane,mlx mlx,mlx cpu:0,cpu:1"
fi

check() {
  local answer
  answer=$(bash scripts/answer.sh "$1" "$2" --raw --temperature 0 --max-tokens 10)
  echo "$2$answer"
  [[ $answer == *"$3"* ]] || die "the answer to '$2' does not hold '$3'; try 'pd-engine doctor $1'"
}

check "$1" "The capital of France is" Paris
check "$1" "2 + 2 equals" 4
say "Both answers are right."

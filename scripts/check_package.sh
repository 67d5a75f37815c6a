#!/usr/bin/env bash
# check_package.sh [MODEL]: unpacks the archive elsewhere and uses it as a stranger would: the program
# in a bare environment, and both examples through find_package with the system's compiler.

source "$(dirname "$0")/common.sh"

model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
bash scripts/package.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
home="$work/moved here"
mkdir "$home"
tar -xzf "$(ls -t build/pd-engine-*.tar.gz | head -n 1)" -C "$home" --strip-components 1

# expect TEXT COMMAND...
expect() {
  local output
  output=$("${@:2}")
  echo "$output"
  [[ $output == *"$1"* ]] || die "$2 did not say '$1'"
}
bare() {
  env -i HOME="$HOME" ${XDG_CACHE_HOME:+"XDG_CACHE_HOME=$XDG_CACHE_HOME"} ${HF_HOME:+"HF_HOME=$HF_HOME"} \
    ${HF_HUB_CACHE:+"HF_HUB_CACHE=$HF_HUB_CACHE"} "$@"
}

question="What is the capital of France?"
"$home/bin/pd-engine" run "$model" "$question" -n 1 </dev/null >/dev/null # downloads, through any proxy
expect Paris bare "$home/bin/pd-engine" run "$model" "$question" --temperature 0 --prefill cpu:0 --decode cpu:1 </dev/null
[ "$(bare "$home/bin/pd-engine" devices | awk '{ print $1, $2 }')" = \
  "$(build/bin/pd-engine devices | awk '{ print $1, $2 }')" ] || die "the archive lacks a device"

if [ "$(uname -s)" = Linux ]; then
  libraries=$(ldd "$home"/bin/* "$home/lib/libpd.so" "$home"/lib/pd-engine/libpd_* 2>/dev/null || true)
  ! grep -F -e "$root" -e "not found" <<<"$libraries" || die "the archive needs more than it holds"
fi
[ -s "$home/share/pd-engine/licenses/INDEX.txt" ] || die "the archive has no licences"

.deps/env/bin/cmake -S "$home/share/pd-engine/examples" -B "$work/examples" --log-level WARNING \
  -DCMAKE_PREFIX_PATH="$home" -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
.deps/env/bin/cmake --build "$work/examples"
expect Paris bare "$work/examples/chat" "$model" "$question" cpu:0 cpu:1
expect Paris bare "$work/examples/complete" "$model" "The capital of France is"
expect "error: " bash -c '! "$0" /no/model hello 2>&1' "$work/examples/chat"

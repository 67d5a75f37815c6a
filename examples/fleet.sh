#!/usr/bin/env bash
# fleet.sh [MODEL [FLAG...]]: two prefill workers and two decode workers behind vllm-router, all on
# loopback, until Ctrl-C. It needs curl, and `pip install vllm-router`. The flags go to each worker.
# The router takes $PORT (30000), the workers the next four, and the router's metrics one more.

set -euo pipefail
engine=${PD_ENGINE:-$(dirname "$0")/../build/bin/pd-engine}
port=${PORT:-30000}
[ $# -gt 0 ] || set -- HuggingFaceTB/SmolLM2-135M-Instruct
# The router sends the workers its own OPENAI_API_KEY, not the client's.
key=${PD_API_KEY:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
export PD_API_KEY=$key PD_PEER_KEY=$key OPENAI_API_KEY=$key

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap exit INT TERM

url() { echo "http://127.0.0.1:$((port + $1))"; }

# worker N FLAG...: starts one, and waits until it serves.
worker() {
  "$engine" serve "${@:2}" --port $((port + $1)) &
  until curl --silent --fail --noproxy '*' --output /dev/null "$(url "$1")/health"; do
    kill -0 $! 2>/dev/null || exit 1
    sleep 0.2
  done
}

for n in 1 2; do worker $n "$@" --role prefill; done
for n in 3 4; do worker $n "$@" --role decode --peer "$(url 1)" --peer "$(url 2)"; done

vllm-router --host 127.0.0.1 --port "$port" --vllm-pd-disaggregation --policy round_robin \
  --prefill "$(url 1)" --prefill "$(url 2)" --decode "$(url 3)" --decode "$(url 4)" \
  --prometheus-host 127.0.0.1 --prometheus-port $((port + 5)) \
  --worker-startup-check-interval 1 --log-level warning &
echo "The OpenAI API is at $(url 0)/v1" >&2
wait $!

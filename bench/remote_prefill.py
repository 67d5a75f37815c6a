"""Times prefill on a worker over loopback: at full speed, and through a link that is throttled.

Exits with 1 if a target of docs/performance.md is missed.
"""

import os
import sys
from argparse import Namespace
from statistics import median
from typing import Any

from common import make_parser
from serving import Server, prompt_of, serving, throttled


def timings(args: Namespace, server: Server, seeds: list[int]) -> dict[str, Any]:
    """Medians over prompts. A worker has one cached if its seed has come before."""
    replies = [server.complete(prompt_of(args.tokens, seed), 1) for seed in seeds]
    if notes := [reply["notes"] for reply in replies if reply["notes"]]:
        raise SystemExit(notes)
    return {key: median(r["timings"][key] for r in replies) for key in ("ttft_ms", "kv_bytes")}


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--worker-device", default="cpu")
    parser.add_argument("--weights", default="q4")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    model = [args.shape.folder, "--random-weights", "--weights", args.weights]
    decoder = [*model, "--decode", "cpu", "--cache", 0]

    # The link and the decoder need a core, as they would have on a second machine.
    threads = max((os.cpu_count() or 1) - 1, 1)
    reader = [*model, "--role", "prefill", "--device", args.worker_device, "--threads", threads]

    with serving(args.engine, *reader) as worker:
        with serving(args.engine, *decoder, "--prefill", "cpu") as alone:
            local = timings(args, alone, [0, 0, 0])["ttft_ms"]
        with serving(args.engine, *decoder, "--prefill", worker.url) as server:
            fast = timings(args, server, [1, 2, 3])
            reply = [server.complete(prompt_of(args.tokens, 3), 1)["timings"] for _ in range(7)]
            copy_ms = median(t["prefill_ms"] + t["handoff_ms"] for t in reply)
        prefill, size = fast["ttft_ms"], fast["kv_bytes"]
        with throttled(worker, size / prefill * 1e3) as url:
            with serving(args.engine, *decoder, "--prefill", url) as server:
                transfer = timings(args, server, [3])["ttft_ms"]
                both = timings(args, server, [4, 5, 6])["ttft_ms"]

    rate, longer = size / copy_ms / 1e6, max(prefill, transfer)
    print(f"first token at {args.tokens:,} tokens, with {size / 1e6:.1f} MB of KV")
    print(
        f"  cpu alone: {local:,.0f} ms; with the worker: {prefill:,.1f} ms, {local / prefill:.1f}x"
    )
    print(f"  transfer alone: {rate:.2f} GB/s; throttled: {transfer:,.0f} ms")
    print(f"  prefill and throttled transfer: {both:,.0f} ms, {both / longer:.2f}x the longer")
    return int(rate <= 1 or both > 1.2 * longer)


if __name__ == "__main__":
    sys.exit(main())

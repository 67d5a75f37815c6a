"""Times `--prefill auto` beside each fixed plan, and its predictions beside what happened.

A CPU decodes. Its helper is a worker on loopback, at full speed and then throttled; or, with
--helper, a device in the same process. Exits with 1 if a target of docs/performance.md is missed.
"""

import os
import random
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from itertools import count, product
from statistics import fmean
from typing import Any

from common import make_parser
from serving import Server, prompt_of, serving, throttled

SEEDS = count()
ORDER = random.Random(0)


def typical(times: list[float]) -> float:
    """The mean of the middle half. On a shared host a median jumps between two levels."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


def ask(server: Server, cached: int, length: int) -> Any:
    """Each prefix is new, so that no server finds in the worker's cache what another put there."""
    prompt = prompt_of(length, next(SEEDS))
    if cached:
        server.complete(prompt[:cached], 1)
    reply = server.complete(prompt, 1)
    if reply["notes"]:
        raise SystemExit(reply["notes"])
    return reply


def compare(args: Namespace, title: str, helper: str) -> bool:
    decoder = [
        *args.model,
        "--decode",
        "cpu",
        *(["--threads", args.threads] if args.threads else []),
    ]
    flags = {name: ["--prefill", name] for name in ("cpu", helper, f"{helper}+cpu")}
    flags["auto"] = ["--peer", helper] if "://" in helper else []
    print(f"\n{title}\n")
    print("| Tokens | Cached | Alone | Split | Shared | auto | Of the best | Predicted |")
    met = True
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*decoder, *more)) for more in flags.values()]
        for length, cached in product(args.lengths, (False, True)):
            prefix = length * 3 // 4 if cached else 0
            # Short prompts are noisier, and cheap to repeat.
            repeats = args.rounds * (10 if length <= 128 else 3 if length <= 512 else 1)
            timings: dict[Server, list[Any]] = {server: [] for server in servers}
            for _ in range(repeats):
                for server in ORDER.sample(servers, len(servers)):
                    timings[server].append(ask(server, prefix, length)["timings"])
            *fixed, auto = [typical([one["ttft_ms"] for one in timings[s]]) for s in servers]
            predicted = typical([one["predicted_ms"] for one in timings[servers[-1]]])
            times = " | ".join(f"{ms:,.1f}" for ms in (*fixed, auto))
            ratio, error = auto / min(fixed), predicted / auto - 1
            print(f"| {length} | {prefix} | {times} | {ratio:.2f} | {error:+.0%} |", flush=True)
            met &= ratio <= 1.1 and abs(error) <= 0.2
    return met


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--weights", default="q4")
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 128, 512, 2047])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--threads", type=int, help="for the decoder, and for the worker")
    parser.add_argument("--helper", help="such as cuda")
    parser.add_argument("--worker-device", default="cpu")
    parser.add_argument("--link", type=float, default=2, help="when throttled, in MB/s")
    args = parser.parse_args()
    args.model = [args.engine, args.shape.folder, "--random-weights", "--weights", args.weights]

    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # so that nothing has been measured yet
        if args.helper:
            return int(not compare(args, f"With {args.helper}", args.helper))
        threads = ["--threads", args.threads] if args.threads else []
        with serving(*args.model, "--device", args.worker_device, *threads) as worker:
            fast = compare(args, "With a fast worker", worker.url)
            with throttled(worker, args.link * 1e6) as url:
                slow = compare(args, f"With the worker behind {args.link:g} MB/s", url)
    return int(not (fast and slow))


if __name__ == "__main__":
    sys.exit(main())

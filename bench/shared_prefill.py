"""Times two one-thread CPU runners on one prompt, against two prompts read side by side.

The unequal pair is a worker process with other kernels, on loopback. Exits with 1 if a target of
docs/performance.md is missed.
"""

import os
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median

from common import make_parser
from serving import Server, prompt_of, serving

SEEDS = count()


def rate(args: Namespace, server: Server) -> float:
    reply = server.complete(prompt_of(args.tokens, next(SEEDS)), 1)
    if reply["notes"]:
        raise SystemExit(reply["notes"])
    return float(1e3 * args.tokens / reply["timings"]["ttft_ms"])


def compare(args: Namespace, name: str, pair: list[Server], shared: Server) -> float:
    """Returns sharing's part of the summed rate, as a median over rounds."""
    rate(args, shared)  # the cut is refined by each request
    rounds = []
    for _ in range(args.rounds):
        with ThreadPoolExecutor(2) as pool:
            summed = sum(pool.map(lambda server: rate(args, server), pair))
        together = rate(args, shared)
        faster = rate(args, pair[0])
        rounds.append((together, summed, faster, together / summed, together / faster))
    together, summed, faster, part, gain = map(median, zip(*rounds, strict=True))
    print(f"{name}: {together:,.1f} tok/s shared, {part:.0%} of {summed:,.1f} side by side")
    print(f"  {gain:.2f}x the faster one alone, at {faster:,.1f} tok/s")
    return float(part)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--weights", default="q4")
    parser.add_argument("--tokens", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slower-kernels", default="avx2", help="a value of PD_CPU_KERNELS")
    args = parser.parse_args()
    model = [args.engine, args.shape.folder, "--random-weights", "--weights", args.weights]
    single = [*model, "--device", "cpu", "--threads", 1]

    with serving(*single) as first:
        both = ["--prefill", "cpu:0+cpu:1", "--decode", "cpu:1", "--threads", 2]
        with serving(*single) as second, serving(*model, *both) as shared:
            equal = compare(args, "equal", [first, second], shared)
        with serving(*single, env=os.environ | {"PD_CPU_KERNELS": args.slower_kernels}) as slower:
            both = ["--prefill", f"{slower.url}+cpu", "--decode", "cpu", "--threads", 1]
            with serving(*model, *both) as shared:
                unequal = compare(args, "unequal", [first, slower], shared)
    return int(equal < 0.85 or unequal < 0.8)


if __name__ == "__main__":
    sys.exit(main())

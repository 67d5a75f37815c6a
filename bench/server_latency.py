"""What one client of `pd-engine serve` sees: its rate, its next turn, and gaps between tokens.

Exits with 1 if a target of docs/performance.md is missed.
"""

import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

from common import bench, make_parser
from serving import Server, prompt_of, serving

LONG = 1500


def first_token_s(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    return list(server.stream(prompt, 1))[0] - start


def one_client(args: Namespace, model: list[object]) -> bool:
    served, benched = [], []
    with serving(args.engine, *model, "--device", args.device) as server:
        server.complete(prompt_of(128, 0), 8)
        for seed in range(1, args.rounds + 1):
            times = list(server.stream(prompt_of(128, seed), 128))
            served.append((len(times) - 1) / (times[-1] - times[0]))
            flags = [*model[1:], "--device", args.device, "-p", 128, "--repeat", 1]
            benched.append(bench(args.engine, args.shape.folder, *flags)["decode_tok_s"])
    share = median(served) / median(benched)
    print(f"one client: {median(served):,.1f} tok/s, {share:.1%} of bench's {median(benched):,.1f}")
    return share >= 0.95


def next_turn(args: Namespace, model: list[object]) -> bool:
    pairs = []
    with serving(args.engine, *model, "--device", args.device) as server:
        for seed in range(args.rounds):
            conversation = prompt_of(LONG, seed)
            turns = conversation, conversation + prompt_of(32, LONG)
            pairs.append([first_token_s(server, turn) for turn in turns])
    cold, warm = map(median, zip(*pairs, strict=True))
    print(f"first token: {cold * 1e3:,.1f} ms cold, {warm * 1e3:,.1f} ms for a next turn of 32")
    return cold >= 10 * warm


def gaps(args: Namespace, model: list[object]) -> bool:
    """Among four streams, while a long prompt is read."""

    def follow(seed: int) -> list[float]:
        times = []
        for arrived in server.stream(prompt_of(16, seed), 2000):
            times.append(arrived)
            if len(times) == 8:
                running.wait()
            if read.is_set():
                break
        return times

    for devices in (["--device", args.device], ["--prefill", "cpu:1", "--decode", args.device]):
        running, read = threading.Barrier(5), threading.Event()
        with serving(args.engine, *model, *devices) as server, ThreadPoolExecutor(4) as pool:
            streams = pool.map(follow, range(4))
            running.wait()
            start = time.perf_counter()
            wait = first_token_s(server, prompt_of(LONG, 9))
            read.set()
            seen = [b - a for times in streams for a, b in pairwise(times) if b > start]
        print(
            f"{' '.join(devices)}: worst gap {max(seen) * 1e3:,.0f} ms, median "
            f"{median(seen) * 1e3:,.0f} ms; the long prompt's first token after {wait:.1f} s"
        )
    return True


def main() -> int:
    cases = {case.__name__: case for case in (one_client, next_turn, gaps)}
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", default="q4")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = [args.shape.folder, "--random-weights", "--weights", args.weights]
    return int(not all([cases[name](args, model) for name in args.cases]))


if __name__ == "__main__":
    sys.exit(main())

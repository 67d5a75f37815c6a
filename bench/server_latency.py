"""What one client of `pd-engine serve` sees: its rate, its next turn, and gaps between tokens.

It needs numpy. Exits with 1 if a target of docs/performance.md is missed.
"""

import sys
import tempfile
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import bench, make_parser
from random_gguf import write_gguf
from serving import Server, prompt_of, serving

LONG = 1500


def first_token_s(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    return list(server.stream(prompt, 1))[0] - start


def one_client(args: Namespace, model: list[object]) -> bool:
    """Many short turns, each in a new process: a shared host's memory speed swings by a third."""
    flags = [*model[1:], "--device", args.device]
    served, benched = [], []
    for seed in range(args.rounds * 8):
        with serving(args.engine, args.file, *flags) as server:
            for _ in range(2):  # the first is a warm-up, as in `bench`
                times = list(server.stream(prompt_of(32, seed), 48))
        served.append((len(times) - 1) / (times[-1] - times[0]))
        row = bench(args.engine, args.file, *flags, "-p", 32, "-n", 48, "--repeat", 1)
        benched.append(row["decode_tok_s"])
    share = median(ours / most for ours, most in zip(served, benched, strict=True))
    print(
        f"one client: {share:.1%} of bench; medians {median(served):,.1f}, {median(benched):,.1f}"
    )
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
    return bool(cold >= 10 * warm)


def gaps(args: Namespace, model: list[object]) -> bool:
    """Among four streams, while a long prompt is read."""

    def follow(seed: int) -> list[float]:
        times = []
        for arrived in server.stream(prompt_of(16, seed), 2000):
            times.append(arrived)
            if len(times) == 8:
                running.release()  # it never waits: that would count as a gap
            if read.is_set():
                break
        return times

    for devices in (["--device", args.device], ["--prefill", "cpu:1", "--decode", args.device]):
        running, read = threading.Semaphore(0), threading.Event()
        with serving(args.engine, *model, *devices) as server, ThreadPoolExecutor(4) as pool:
            streams = pool.map(follow, range(4))
            for _ in range(4):
                running.acquire()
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
    parser.add_argument("--weights", default="auto", help="what the Q4_0 file becomes")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.file = Path(folder, "model.gguf")
        write_gguf(args.file, args.shape, "Q4_0")
        model = [args.file, "--weights", args.weights]
        return int(not all([cases[name](args, model) for name in args.cases]))


if __name__ == "__main__":
    sys.exit(main())

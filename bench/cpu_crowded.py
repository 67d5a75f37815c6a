"""Times PD-Engine and llama.cpp with more threads than cores, and beside busy programs.

It needs Linux, numpy, and a llama-bench that was built for this processor.
Exits with 1 if we keep less than half of a fair share in any case.
"""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from common import make_parser
from cpu_vs_llama_cpp import Case, Settings, time_ours, time_peer
from random_gguf import write_gguf

CASES = [Case("prefill", 128), Case("decode", 128)]


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if sys.platform != "linux":
        raise SystemExit("only Linux can hold a program to some of its cores")
    cores = sorted(os.sched_getaffinity(0))[: args.cores]
    os.sched_setaffinity(0, cores)
    count = len(cores)
    crowds = [(count, 0), (2 * count, 0), (8 * count, 0), (count, 1), (count, count)]

    ours, theirs = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_gguf(file, args.shape, "Q4_K_M")
        os.sync()
        for threads, busy in args.rounds * crowds:
            options = Namespace(**vars(args), threads=threads)
            with busy_programs(busy):
                for case in CASES:
                    row = time_ours(options, file, case)
                    ours[threads, busy, case].append(row[f"{case.phase}_tok_s"])
                    theirs[threads, busy, case].append(time_peer(options, file, case, Settings()))

    met = True
    print("| Threads | Busy programs | Case | PD-Engine | Kept | llama.cpp | Kept |")
    for threads, busy, case in ours:
        rate, peer = (median(rates[threads, busy, case]) for rates in (ours, theirs))
        alone, peer_alone = (median(rates[count, 0, case]) for rates in (ours, theirs))
        met &= rate / alone >= threads / (threads + busy) / 2
        print(
            f"| {threads} | {busy} | {case} | {rate:,.1f} | {rate / alone:.0%} "
            f"| {peer:,.1f} | {peer / peer_alone:.0%} |"
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

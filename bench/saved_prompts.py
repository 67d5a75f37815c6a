"""Times the first token of a long prompt, cold and then in a new process with --cache-dir.

Flags that are not named here go to `pd-engine run`. The prompt is seeded token ids. Exits with 1 if
a restart takes more than a tenth of the cold time, or changes the answer.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import HERE, json_from

TARGET = 0.1
QUESTION = 50  # tokens at the end that differ, where prompts share only their start


def saved_files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def forget_pages(folder: Path) -> None:
    """So that the files come from the disk, as after a reboot. Only Linux can be asked."""
    if sys.platform == "linux":
        for path in saved_files(folder):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3, help="restarts of each kind")
    parser.add_argument("--under", type=Path, help="a folder on the disk to measure")
    args, flags = parser.parse_known_args()
    draws = random.Random(1)

    def text(count: int) -> list[int]:
        return [draws.randrange(100, 1000) for _ in range(count)]

    def run(ids: list[int], folder: Path) -> Any:
        forget_pages(folder)
        words = ["--device", args.device, "--cache-dir", folder, "--json", "--temperature", 0]
        words += ["--max-tokens", 8, "--ids", ",".join(map(str, ids)), *flags]
        return json_from(args.engine, "run", args.model, *words)

    with tempfile.TemporaryDirectory(dir=args.under) as name:
        folder, prompt = Path(name), text(args.tokens)
        cold = run(prompt, folder)
        size = sum(path.stat().st_size for path in saved_files(folder))
        same = [run(prompt, folder) for _ in range(args.rounds)]
        other = [run(prompt[:-QUESTION] + text(QUESTION), folder) for _ in range(args.rounds)]

    cold_ms = cold["timings"]["ttft_ms"]
    print(f"cold: {cold_ms:,.0f} ms to the first token; {size / 2**20:,.0f} MiB saved")
    passed = all(reply["output_ids"] == cold["output_ids"] for reply in same)
    if not passed:
        print("a restart changed the answer")
    for label, replies in ("the same prompt", same), (f"{QUESTION} other tokens at its end", other):
        median = statistics.median(reply["timings"]["ttft_ms"] for reply in replies)
        print(f"{label}: {median:,.0f} ms, or {median / cold_ms:.1%} of that")
        passed &= median <= TARGET * cold_ms
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

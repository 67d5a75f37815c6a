"""Times PD-Engine and llama.cpp in turns, on the same GGUF files of random weights.

It needs numpy, a C++ compiler, and a llama-bench that was built for this processor.
Exits with 1 if a target of docs/performance.md is missed.
"""

import json
import os
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from common import Shape, bench, build_ceilings, json_from, make_parser, seconds_for
from random_gguf import LABELS, OTHER_LABELS, write_gguf

MIB = 1 << 20
OUTPUT_TOKENS = 32


class Case(NamedTuple):
    phase: str
    prompt: int

    def __str__(self) -> str:
        return f"{self.phase} {'after ' * (self.phase == 'decode')}{self.prompt:,}"


class Settings(NamedTuple):
    """The peer's. Without repacking it has other kernels, which are faster for some prompts."""

    flash_attention: int = 1
    repack: int = 1


CASES = [Case("prefill", 128), Case("prefill", 512), Case("decode", 128), Case("decode", 1024)]


def time_ours(args: Namespace, file: Path, case: Case) -> dict[str, float]:
    flags = ["--device", "cpu", "--threads", args.threads, "--repeat", 1, "-p", case.prompt]
    if case.phase == "prefill":
        return bench(args.engine, file, *flags, "-n", 1)
    return bench(args.engine, file, *flags, "-n", OUTPUT_TOKENS + 1, "--cached", case.prompt - 1)


def peer_command(args: Namespace, file: Path, *flags: object) -> list[object]:
    once = ["-r", 1, "--no-warmup", "-o", "json"]
    limit = ["env", f"OMP_NUM_THREADS={args.threads}"]  # its AMX loader ignores -t
    return [*limit, args.llama_bench, "-m", file, "-t", args.threads, *once, *flags]


def time_peer(args: Namespace, file: Path, case: Case, settings: Settings) -> float:
    """Its own warm-up is the whole case again; a short prompt, or the depth, does as well."""
    work = ["-p", f"32,{case.prompt}", "-n", 0]
    if case.phase == "decode":
        work = ["-p", 0, "-n", OUTPUT_TOKENS, "-d", case.prompt]
    flags = ["-fa", settings.flash_attention, "--repack", settings.repack]
    *_, row = json_from(*peer_command(args, file, *flags, *work))
    return float(row["avg_ts"])


def tune_peer(args: Namespace, file: Path, case: Case) -> tuple[float, Settings]:
    """Turns each setting off in turn, and leaves it so if that is faster."""
    best = time_peer(args, file, case, Settings()), Settings()
    for name in Settings._fields:
        other = best[1]._replace(**{name: 0})
        best = max(best, (time_peer(args, file, case, other), other))
    return best


def time_first_token(args: Namespace, file: Path) -> list[tuple[float, float]]:
    """Each as a whole process that loads the cached file and reads a 16-token prompt."""
    ids = ",".join(map(str, range(100, 116)))
    ours = [args.engine, "run", file, "--device", "cpu", "--threads", args.threads]
    theirs = peer_command(args, file, "-p", 16, "-n", 0)
    runs = 5 * args.rounds
    return [(seconds_for(*ours, "--ids", ids, "-n", 1), seconds_for(*theirs)) for _ in range(runs)]


def measure(args: Namespace, file: Path, label: str, ceilings: Path) -> dict[str, Any]:
    """The peer finds its best settings for each case in the first round, and keeps them."""
    ours, theirs, limits = defaultdict(list), defaultdict(list), []
    settings: dict[Case, Settings] = {}
    for _ in range(args.rounds):
        limits.append(json_from(ceilings, args.threads))
        # The short cases are the noisier, and cheap to repeat.
        for case in CASES + 2 * [case for case in CASES if case.prompt <= 128]:
            ours[case].append(time_ours(args, file, case))
            if case in settings:
                rate = time_peer(args, file, case, settings[case])
            else:
                rate, settings[case] = tune_peer(args, file, case)
            theirs[case].append(rate)

    arithmetic = "float_gop_s" if label == "F16" else "int8_gop_s"
    peak = {name: median(limit[name] for limit in limits) for name in limits[0]}
    speeds = {}
    for case, rows in ours.items():
        if case.phase == "prefill":
            # The last layer gives most tokens only their KV, which the bench does not allow for.
            done = 1 - 1 / args.shape.layers if args.layers else 1
            share = 1e3 * done * median(row["prefill_tflop_s"] for row in rows) / peak[arithmetic]
        else:
            share = median(row["decode_gb_s"] for row in rows) / peak["read_gb_s"]
        rate = median(row[f"{case.phase}_tok_s"] for row in rows)
        speeds[str(case)] = {"ours": rate, "peer": median(theirs[case]), "of_ceiling": share}

    s = args.shape
    attention_layers = sum(not s.is_recurrent(layer) for layer in range(s.layers))
    position_mib = attention_layers * s.kv_heads * s.head_dim * 4 / MIB
    beside_kv = max(
        row["peak_rss_mb"] - (row["prompt_tokens"] + row["output_tokens"]) * position_mib
        for rows in ours.values()
        for row in rows
    )
    return {
        "ceilings": peak,
        "tok_s": speeds,
        "memory_over_file": beside_kv * MIB / file.stat().st_size,
        "first_token_s": time_first_token(args, file),
    }


def make_file(args: Namespace, label: str, scratch: Path) -> Path:
    s = args.shape
    made = "quantised" if args.llama_quantize else "random"
    file: Path = (args.keep or scratch) / f"{s.folder.name}-{s.layers}-{made}-{label}.gguf"
    if file.exists():
        return file
    if args.llama_quantize:
        source, partial = scratch / "source.gguf", file.with_suffix(".partial")
        write_gguf(source, s, "F16")
        seconds_for(args.llama_quantize, source, partial, label)
        source.unlink()
        partial.rename(file)
    else:
        write_gguf(file, s, label)
    os.sync()  # so that writing it back does not disturb the timings
    return file


def meets_target(label: str, case: str, row: dict[str, float], usual: bool) -> bool:
    ratio = row["ours"] / row["peer"]
    if not usual and case.startswith("decode"):
        return ratio >= 1.3 or row["of_ceiling"] >= 0.85
    return ratio >= (1.2 if label == "F16" else 1.5)


def report(shape: Shape, label: str, result: dict[str, Any]) -> bool:
    """Prints one type's rows, and says whether it met every target."""
    first, peer_first = map(median, zip(*result["first_token_s"], strict=True))
    best, peer_best = map(min, zip(*result["first_token_s"], strict=True))
    usual = shape.family == "llama" and label in LABELS
    met = bool((first <= peer_first or not usual) and result["memory_over_file"] <= 1.15)
    for case, row in result["tok_s"].items():
        ratio = row["ours"] / row["peer"]
        met &= meets_target(label, case, row, usual)
        print(
            f"| {label} | {case} | {row['ours']:,.1f} | {row['peer']:,.1f} | {ratio:.2f} "
            f"| {row['of_ceiling']:.0%} |"
        )
    print(
        f"{label}: first token {first:.2f} s against {peer_first:.2f}, at best {best:.2f} against "
        f"{peer_best:.2f}; memory beside KV {result['memory_over_file']:.2f} x the file; "
        f"ceilings {result['ceilings']}",
        flush=True,
    )
    return met


def main() -> int:
    parser = make_parser(__doc__, any_family=True)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--llama-quantize", type=Path, help="makes the files with it, from F16")
    parser.add_argument("--layers", type=int, help="instead of the shape's own number")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for later runs")
    parser.add_argument("--types", nargs="+", choices=LABELS + OTHER_LABELS, default=LABELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="a JSON file for cpu_chart.py")
    args = parser.parse_args()
    args.shape = replace(args.shape, layers=args.layers or args.shape.layers)

    results = {}
    met = True
    print("| File | Case | PD-Engine | llama.cpp | Ratio | Of the ceiling |")
    with tempfile.TemporaryDirectory() as folder:
        ceilings = build_ceilings(Path(folder))
        for label in args.types:
            file = make_file(args, label, Path(folder))
            results[label] = measure(args, file, label, ceilings)
            met &= report(args.shape, label, results[label])
            if not args.keep:
                file.unlink()
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

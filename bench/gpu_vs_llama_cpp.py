"""Times PD-Engine and llama.cpp on one NVIDIA GPU, on the same 4-bit GGUF files of random weights.

It needs numpy, PyTorch for the card's product rate, the target gpu_read_ceiling, and llama-bench
and llama-batched-bench built for the card. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from common import HERE, Shape, bench, json_from, seconds_for
from random_gguf import tensors, write_gguf

SHAPES = ["llama-8b", "gemma3-12b", "qwen3.5-27b", "gpt-oss-20b", "qwen3.5-35b-a3b"]
SHORT, LONG, OUTPUT_TOKENS = 128, 32768, 128
MICRO_BATCHES = "512,2048,4096"
DENSE_DECODE_SHARE = 0.65
NEAR_THE_LIMIT = 0.8  # a share that meets a row, however fast the peer is
GIB = 1 << 30
PRODUCT_RATE = """
import torch
from torch.utils.benchmark import Timer
a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
print(2 * 8192**3 / 1e12 / Timer("a @ b.T", globals={"a": a, "b": b}).timeit(20).mean)
"""


class Case(NamedTuple):
    phase: str
    prompt: int
    sequences: int = 1

    def __str__(self) -> str:
        if self.sequences > 1:
            return f"{self.sequences} sequences"
        return f"{self.phase} {'after' if self.phase == 'decode' else 'of'} {self.prompt:,}"


TARGETS = {
    Case("decode", SHORT): 1.4,
    Case("decode", LONG): 1.3,
    Case("prefill", 512): 1.5,
    Case("prefill", 8192): 2,
    Case("prefill", LONG): 2,
    Case("decode", SHORT, 4): 1.5,
    Case("decode", SHORT, 32): 1.5,
}


def label_of(shape: Shape) -> str:
    """gpt-oss is published in MXFP4, which llama-quantize leaves as it is."""
    return "MXFP4" if shape.family == "gpt_oss" else "Q4_K_M"


def more_expert_bytes(shape: Shape, sequences: int) -> float:
    """What a step reads beyond one token's experts, if the sequences choose at random."""
    if not shape.experts:
        return 0
    every = sum(one.bytes for one in tensors(shape, label_of(shape)) if "_exps" in one.name)
    chosen = shape.chosen / shape.experts
    return every * (1 - (1 - chosen) ** sequences - chosen)


def time_ours(args: argparse.Namespace, shape: Shape, file: Path) -> dict[str, Any]:
    """For each case, its tokens a second, and its GB/s or TFLOP/s."""
    flags = ["--device", "cuda", "-n", OUTPUT_TOKENS, "--repeat", args.repeat]
    prompts = ",".join(map(str, sorted({case.prompt for case in TARGETS})))
    alone = json_from(args.engine, "bench", file, "--json", "-p", prompts, *flags)["results"]
    found = {}
    for case in TARGETS:
        [row] = (row for row in alone if row["prompt_tokens"] == case.prompt)
        if case.sequences > 1:
            row = bench(args.engine, file, "-p", case.prompt, "--batch", case.sequences, *flags)
        rate = row[f"{case.phase}_tok_s"]
        more = rate / case.sequences * more_expert_bytes(shape, case.sequences) / 1e9
        work = row["decode_gb_s"] + more if case.phase == "decode" else row["prefill_tflop_s"]
        found[str(case)] = rate, work
    return found


def peer_rows(args: argparse.Namespace, program: object, *flags: object, streams: int = 0) -> Any:
    """`streams` lets it run independent parts of a step side by side."""
    command = [str(word) for word in (args.llama / str(program), "-ngl", 999, "-fa", "on", *flags)]
    environment = os.environ | {"GGML_CUDA_GRAPH_OPT": str(streams)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def time_peer(args: argparse.Namespace, file: Path) -> dict[str, Any]:
    """Each case's best. The longest prompt runs once, with the settings that suit shorter ones."""
    single = ["llama-bench", "-m", file, "-o", "jsonl", "-b", 4096, "-r", args.repeat]
    prefills = peer_rows(args, *single, "-p", "512,8192", "-n", 0, "-ub", MICRO_BATCHES)
    best = {row["n_prompt"]: row for row in sorted(prefills, key=lambda row: row["avg_ts"])}
    found = {Case("prefill", prompt): row["avg_ts"] for prompt, row in best.items()}
    decode = [*single, "-p", 0, "-n", OUTPUT_TOKENS, "-d", SHORT]
    found[Case("decode", SHORT)], streams = max(
        (peer_rows(args, *decode, streams=streams)[0]["avg_ts"], streams) for streams in (0, 1)
    )

    micro_batch = best[8192]["n_ubatch"]
    batched = ["llama-batched-bench", "-m", file, "--output-format", "jsonl", "-b", 4096]
    batched += ["-ub", micro_batch, "-ntg", OUTPUT_TOKENS]
    long = ["-npp", f"512,{LONG}", "-npl", 1, "-c", LONG + 256]
    *_, row = peer_rows(args, *batched, *long, streams=streams)
    found[Case("prefill", LONG)], found[Case("decode", LONG)] = row["speed_pp"], row["speed_tg"]
    several = ["-npp", SHORT, "-npl", "4,4,32,32", "-c", 32 * (SHORT + OUTPUT_TOKENS)]
    for row in sorted(peer_rows(args, *batched, *several), key=lambda row: row["speed_tg"]):
        found[Case("decode", SHORT, row["pl"])] = row["speed_tg"]
    settings = {"micro_batch": micro_batch, "streams": streams}
    return {str(case): rate for case, rate in found.items()} | settings


def first_token(args: argparse.Namespace, file: Path, tokens: int = 1) -> list[object]:
    ids = ",".join(map(str, range(100, 116)))
    return [
        args.engine,
        "run",
        file,
        "--device",
        "cuda",
        "--ids",
        ids,
        "--ignore-eos",
        "-n",
        tokens,
    ]


def time_first_tokens(args: argparse.Namespace, file: Path) -> list[float]:
    """Each as a whole process that loads the cached file and reads a 16-token prompt."""
    theirs = [args.llama / "llama-bench", "-m", file, "-ngl", 999, "-p", 16, "-n", 0]
    commands = [first_token(args, file), [*theirs, "-r", 1, "--no-warmup"]]
    rounds = [[seconds_for(*command) for command in commands] for _ in range(args.repeat)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def peak_memory(args: argparse.Namespace, file: Path) -> int:
    """The most that the card holds during a short answer, whose KV is counted too."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    seen = [json_from(*query)]
    command = [str(word) for word in first_token(args, file, OUTPUT_TOKENS)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as engine:
        while engine.poll() is None:
            seen.append(json_from(*query))
            time.sleep(0.02)
    if engine.returncode != 0:
        raise SystemExit(f"pd-engine run failed on {file}")
    return int(max(seen) - seen[0]) << 20


def measure(args: argparse.Namespace, shape: Shape, saved: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        file = Path(folder) / "model.gguf"
        write_gguf(file, shape, label_of(shape))
        found: dict[str, Any] = {"file": file.stat().st_size, "memory": peak_memory(args, file)}
        found["ours"] = time_ours(args, shape, file)
        found["peer"] = saved["peer"] if saved else time_peer(args, file)
        if not saved:
            found["first_token"] = time_first_tokens(args, file)
    return found


def report(shape: Shape, found: dict[str, Any], limits: dict[str, float]) -> bool:
    """Prints the shape's table, and returns whether all of it meets the targets."""
    rows = []
    for case, target in TARGETS.items():
        (ours, work), theirs = found["ours"][str(case)], found["peer"][str(case)]
        share = work / limits[case.phase]
        met = ours >= target * theirs or (
            share >= NEAR_THE_LIMIT and target * theirs > ours / share
        )
        if case == Case("decode", SHORT) and not shape.experts:
            met = met and share >= DENSE_DECODE_SHARE
        rows.append(
            (f"{case} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | {share:.0%}", met)
        )
    if "first_token" in found:
        ours, theirs = found["first_token"]
        cells = f"a process's first token, s | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} | "
        rows.append((cells, ours <= theirs))
    room = 1.1 * found["file"] + 1.5 * GIB
    cells = (
        f"memory, GiB, for a file of {found['file'] / GIB:.1f} | {found['memory'] / GIB:.1f} | | | "
    )
    rows.append((f"{cells}{found['memory'] / room:.0%}", found["memory"] <= room))

    print(f"\n| {shape.folder.name}, tok/s | PD-Engine | llama.cpp | Ratio | Of the limit |")
    print("|---|---:|---:|---:|---:|")
    for cells, met in rows:
        print(f"| {cells}{'' if met else ' MISSED'} |", flush=True)
    return all(met for _, met in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="in bench/shapes")
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    peer.add_argument("--saved", type=Path, help="take the peer's figures from an earlier --save")
    parser.add_argument("--save", type=Path, help="write all figures there, as JSON")
    parser.add_argument("--repeat", type=int, default=3, help="timed runs of each case")
    parser.add_argument("--scratch", type=Path, help="where to write one model file at a time")
    args = parser.parse_args()

    saved = json.loads(args.saved.read_text()) if args.saved else {}
    if missing := [name for name in args.shapes if saved and name not in saved]:
        parser.error(f"{args.saved} has no figures for {missing[0]}")
    limits = saved.get("limits") or {
        "decode": json_from(args.engine.with_name("gpu_read_ceiling")),
        "prefill": json_from(sys.executable, "-c", PRODUCT_RATE),
    }
    print(
        f"The card reads {limits['decode']:,} GB/s and multiplies {limits['prefill']:.0f} TFLOP/s."
    )
    figures: dict[str, Any] = {"limits": limits}
    met = []
    for name in args.shapes:
        shape = Shape.named(name)
        figures[name] = measure(args, shape, saved.get(name))
        met.append(report(shape, figures[name], limits))
        if args.save:
            partial = args.save.with_suffix(".partial")
            partial.write_text(json.dumps(figures, indent=1))
            partial.rename(args.save)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

"""Times a model that is larger than --gpu-memory, beside llama.cpp held to the same memory.

It needs numpy, a C++ compiler, the target gpu_read_ceiling, and llama-bench built for the card and
the processor. llama.cpp gets its best setting for each row. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import HERE, Shape, build_ceilings, json_from
from random_gguf import write_gguf

TARGETS = {"qwen3.5-35b-a3b": (2.5, 1.4), "qwen3.5-27b": (2, 1.2)}  # prefill, decode
SHARE_OF_THE_MEMORIES = 0.85  # meets a dense model's decode too
LONG, SHORT, OUTPUT_TOKENS = 8192, 128, 128
CONTEXT = LONG + 2 * OUTPUT_TOKENS
MIB = 1 << 20
# Without a mapping its weights are pinned. Micro-batches of 2,048 and 8,192 are slower.
PEER_PREFILLS: list[list[object]] = [["-lm", "none", "-ub", 4096]]
PEER_DECODES: list[list[object]] = [["-lm", "none"], ["-lm", "mmap"]]
# By itself it leaves whole layers of a dense model on the host. This is our placement instead.
ONLY_MLPS: list[object] = ["-ngl", 999, "-ot", r"blk\.([0-9]|[1-5][0-9])\.ffn_(gate|up|down)=CPU"]


def card_mib(what: str) -> int:
    query = ["nvidia-smi", "--id=0", f"--query-gpu=memory.{what}", "--format=csv,noheader,nounits"]
    return int(json_from(*query))


def watched(*command: object) -> tuple[str, int]:
    """What it prints, and the most MiB of the card that it holds."""
    before = card_mib("used")
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with subprocess.Popen([*query, "-lms", "200"], stdout=subprocess.PIPE, text=True) as watcher:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        time.sleep(0.2)
        watcher.terminate()
        seen = watcher.communicate()[0].split()
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed with {done.returncode}: {done.stderr[-1000:]}")
    return done.stdout, max(map(int, seen)) - before


def time_ours(args: argparse.Namespace, file: Path) -> dict[str, Any]:
    flags = [file, "--json", "--gpu-memory", f"{args.memory}MiB", "--threads", args.threads]
    flags += ["--context", CONTEXT]
    lengths = ["-p", f"{SHORT},{LONG}", "-n", OUTPUT_TOKENS, "--repeat", args.repeat]
    # Any token may come, as in llama-bench. An answer that repeats itself would flatter the cache.
    lengths += ["--temperature", 100, "--top-k", 0, "--top-p", 1]
    out, card = watched(args.engine, "bench", *flags, *lengths)
    short, long = json.loads(out)["results"]
    return {
        "prefill": long["prefill_tok_s"],
        "decode": short["decode_tok_s"],
        "decode_after_long": long["decode_tok_s"],
        "short_ms": short["ttft_ms"],
        "card_mib": card,
        "host_mib": long["peak_rss_mb"],
        "placement": json_from(args.engine, "plan", *flags)["placement"],
    }


def fill_context(args: argparse.Namespace, file: Path) -> dict[str, int]:
    """With no --context: the longest that it accepts, and what the card then holds."""
    command = [args.engine, "bench", file, "--gpu-memory", f"{args.memory}MiB", "--repeat", 1]
    words = list(map(str, [*command, "-p", 1 << 29]))
    refusal = subprocess.run(words, capture_output=True, text=True, check=False).stderr
    [longest] = map(int, re.findall(r"the context holds (\d+)", refusal))
    _, card = watched(*command, "-p", longest - 16, "-n", 16, "--draft", "auto")
    return {"longest": longest, "full_card_mib": card}


def time_peer(args: argparse.Namespace, file: Path, dense: bool) -> dict[str, Any]:
    common = [args.llama / "llama-bench", "-m", file, "-o", "jsonl", "-fa", "on", "-b", LONG]
    common += ["-t", args.threads, "-r", args.repeat]
    fit = ["-fitc", CONTEXT, "-fitt", card_mib("free") - args.memory]
    phases = {
        "prefill": (["-p", LONG, "-n", 0], PEER_PREFILLS),
        "decode": (
            ["-p", 0, "-n", 32 if dense else 64, "-d", SHORT],
            PEER_DECODES + [ONLY_MLPS] * dense,
        ),
    }
    found: dict[str, Any] = {"runs": []}
    for phase, (work, settings) in phases.items():
        for setting in settings:
            try:
                out, card = watched(
                    *common, *work, *setting, *([] if setting is ONLY_MLPS else fit)
                )
            except RuntimeError as error:
                print(error, file=sys.stderr)
                continue
            rate = json.loads(out.splitlines()[-1])["avg_ts"]
            found["runs"].append({"phase": phase, "flags": setting, "rate": rate, "card_mib": card})
            print(f"llama.cpp, {found['runs'][-1]}", file=sys.stderr, flush=True)
            # It may go over: those runs count too, unless they are far off.
            if card <= 1.1 * args.memory:
                found[phase] = max(found.get(phase, 0), rate)
    return found


def report(name: str, size: int, ours: Any, peer: Any, rates: dict[str, float], limit: int) -> bool:
    print(f"\n| {name}, tok/s | PD-Engine | llama.cpp | Ratio |\n|---|---:|---:|---:|")
    held = {one["device"]: one["weight_bytes"] for one in ours["placement"]}
    # Of the embedding, which the host holds, a token reads one row.
    shape = Shape.named(name)
    held["cpu"] -= shape.vocab * shape.hidden * 4.625 / 8
    allowed = 1 / sum(held[device] / 1e9 / rate for device, rate in rates.items())
    card = max(ours["card_mib"], ours["full_card_mib"])
    met = card <= limit and ours["host_mib"] * MIB <= 1.15 * size
    for phase, target in zip(("prefill", "decode"), TARGETS[name], strict=True):
        theirs = peer.get(phase, float("nan"))
        is_met = ours[phase] >= target * theirs
        if phase == "decode" and not shape.experts:
            is_met |= ours[phase] >= SHARE_OF_THE_MEMORIES * allowed
        cells = f"{phase} | {ours[phase]:,.1f} | {theirs:,.1f} | {ours[phase] / theirs:.2f}"
        print(f"| {cells}{'' if is_met else ' MISSED'} |")
        met &= is_met
    if not shape.experts:
        print(f"Reading each weight where it lies would allow {allowed:.1f} tok/s.")
    print(f"Decode after {LONG} tokens: {ours['decode_after_long']:.1f} tok/s.")
    print(f"The first token after {SHORT} takes {ours['short_ms']:.0f} ms.")
    print(f"The card held at most {card} MiB, with up to {ours['longest']} tokens of context.")
    print(f"The host held {ours['host_mib'] * MIB / size:.2f} times the file.", flush=True)
    return bool(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(TARGETS), help=" or ".join(TARGETS))
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    parser.add_argument("--llama", type=Path, help="the folder of llama-bench; else it is left out")
    parser.add_argument("--memory", type=int, default=8192, help="of the card, in MiB")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeat", type=int, default=2, help="timed runs of each case")
    parser.add_argument("--keep", type=Path, help="keep the model files in this folder")
    args = parser.parse_args()

    met = []
    with tempfile.TemporaryDirectory() as folder:
        rates = {
            "cuda": json_from(args.engine.with_name("gpu_read_ceiling")),
            "cpu": json_from(build_ceilings(Path(folder)), args.threads)["read_gb_s"],
        }
        print(f"The card reads {rates['cuda']:,.0f} GB/s, and the host {rates['cpu']:.0f}.")
        for name in args.shapes:
            file = (args.keep or Path(folder)) / f"{name}.gguf"
            if not file.exists():
                write_gguf(file, Shape.named(name), "Q4_K_M")
            os.sync()
            ours = time_ours(args, file) | fill_context(args, file)
            peer = time_peer(args, file, not Shape.named(name).experts) if args.llama else {}
            met.append(report(name, file.stat().st_size, ours, peer, rates, args.memory))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
